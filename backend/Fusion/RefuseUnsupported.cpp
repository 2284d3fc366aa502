#include "Fusion/Dataflow.h"
#include "Fusion/Passes.h"
#include "Import/OpChecker.h"

namespace fly::graph {

LogicalResult refuseUnsupported(FuncOp function) {
  OpChecker checker(DType::named(function.getDefaultFloat()));
  for (NodeOp node : llvm::to_vector(function.getOps<NodeOp>())) {
    try {
      checker.check(node);
    } catch (const Refusal &refusal) {
      // A call that cannot be opened runs by itself, and then says what is wrong.
      if (refusal.eagerRefuses && function.getExamples())
        return emitError(node.getLoc(), refusal.what());
      refuse(node, refusal.what());
    }
  }
  return success();
}

} // namespace fly::graph
