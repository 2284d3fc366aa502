#include "Fusion/Dataflow.h"
#include "Fusion/Passes.h"

#include "mlir/IR/IRMapping.h"

namespace fly::graph {
namespace {

/// Whether it is nothing but nodes, and each result is a node of its own.
bool canOpen(FuncOp callee) {
  llvm::SmallDenseSet<Operation *> results;
  return llvm::all_of(callee.getBody()->without_terminator(), llvm::IsaPred<NodeOp>) &&
         llvm::all_of(callee.getYielded(), [&](Value result) {
           return result.getDefiningOp() && results.insert(result.getDefiningOp()).second;
         });
}

SmallVector<Value> open(OpBuilder &b, CallOp call, FuncOp callee) {
  IRMapping values;
  values.map(callee.getBody()->getArguments(), call.getInputs());
  for (NodeOp original : callee.getOps<NodeOp>()) {
    auto node = cast<NodeOp>(b.clone(*original, values));
    node->walk([&](Operation *op) { op->setLoc(call.getLoc()); });
    LayoutAttr layout = node.getLayout();
    node.setLayoutAttr(LayoutAttr::get(b.getContext(), call.getLayout().getDevice(),
                                       layout.getOrder(), layout.getGaps(), layout.getRepeats()));
    node.setId(call.getIds().front());
    node.setOpened(true);
    node.setInner(true);
    node.setPhase(call.getPhase());
    node.setFaultAttr(call.getFaultAttr());
  }
  SmallVector<Value> results;
  for (auto [result, id] : llvm::zip_equal(callee.getYielded(), call.getIds())) {
    auto node = results.emplace_back(values.lookup(result)).getDefiningOp<NodeOp>();
    node.setId(id);
    node.setInner(false);
  }
  return results;
}

SmallVector<Value> close(OpBuilder &b, CallOp call) {
  SmallVector<Value> results;
  for (auto [type, id] : llvm::zip_equal(call.getResultTypes(), call.getIds()))
    results.push_back(
        OpaqueOp::create(b, call.getLoc(), type, id, call.getInputs(), call.getLayout()));
  return results;
}

} // namespace

LogicalResult openCalls(FuncOp function) {
  SymbolTable symbols(function->getParentOp());
  for (CallOp call : llvm::to_vector(function.getOps<CallOp>())) {
    OpBuilder b(call);
    auto callee = symbols.lookup<FuncOp>(call.getCallee());
    call->replaceAllUsesWith(canOpen(callee) ? open(b, call, callee) : close(b, call));
    call.erase();
  }
  // Nothing falls back to the framework's ops inside a definition.
  if (!function.getExamples())
    for (NodeOp node : function.getOps<NodeOp>())
      node.getNeedsMutable().clear();
  tidy(function);
  return success();
}

} // namespace fly::graph
