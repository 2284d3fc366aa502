#include "Analysis/Dependence.h"
#include "Transforms/Transforms.h"

namespace fly {

void hoistReductions(KernelOp kernel) {
  bool changed = false;
  kernel.walk([&](ReduceOp outer) {
    Block &body = *outer.getBody();
    DenseSet<Value> changing = dependentsOf(body, body.getArguments());
    // Then the terms of a quantiser's block are seen to share its scale.
    auto contract = outer->getParentOfType<ContractOp>();
    if (!(contract && contract.getNarrow()) &&
        llvm::all_of(body.getOps<ReduceOp>(),
                     [&](ReduceOp inner) { return changing.contains(inner); }))
      return;
    for (Operation &op : llvm::make_early_inc_range(body.without_terminator()))
      if (!changing.contains(op.getResult(0)))
        op.moveBefore(outer);
    changed = true;
  });
  if (changed)
    cleanUp(kernel);
}

} // namespace fly
