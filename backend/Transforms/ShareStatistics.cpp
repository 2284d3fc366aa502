#include "Analysis/Dependence.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

void moveStatistics(ContractOp op) {
  constexpr unsigned kColumnIndices = 2;
  Block &lhs = op.getLhs().front(), &epilogue = op.getEpilogue().front();
  ValueRange ofOutput = epilogue.getArguments().drop_front(kColumnIndices);
  SmallVector<Value> statistics = statisticsOf(epilogue, ofOutput);
  DenseSet<Value> changing = dependentsOf(epilogue, ofOutput);

  IRMapping values;
  values.map(epilogue.getArguments().take_front(kColumnIndices), lhs.getArguments());
  OpBuilder b(lhs.getTerminator());
  for (Operation &each : epilogue)
    if (each.getNumResults() == 1 && !changing.contains(each.getResult(0)))
      b.clone(each, values);
  for (Value statistic : statistics) {
    cast<YieldOp>(lhs.getTerminator()).getValuesMutable().append(values.lookup(statistic));
    statistic.replaceAllUsesWith(epilogue.addArgument(statistic.getType(), statistic.getLoc()));
  }
}

} // namespace

void shareStatistics(KernelOp kernel) {
  if (llvm::none_of(kernel.getOps<ContractOp>(), [](ContractOp op) { return op.getNarrow(); }))
    return;
  hoistReductions(kernel);
  for (ContractOp op : kernel.getOps<ContractOp>())
    moveStatistics(op);
  // The copies merge with the prologue's own.
  cleanUp(kernel);
}

} // namespace fly
