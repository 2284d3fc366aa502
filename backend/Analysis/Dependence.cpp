#include "Analysis/Dependence.h"

namespace fly {

DenseSet<Value> dependentsOf(Block &block, ValueRange sources) {
  DenseSet<Value> found(sources.begin(), sources.end());
  auto isIndependent = [&](Operation *op) {
    return WalkResult(success(
        llvm::none_of(op->getOperands(), [&](Value each) { return found.contains(each); })));
  };
  for (Operation &op : block)
    if (op.walk(isIndependent).wasInterrupted())
      found.insert_range(op.getResults());
  return found;
}

SmallVector<Value> statisticsOf(Block &block, ValueRange indices) {
  DenseSet<Value> changing = dependentsOf(block, indices);
  DenseSet<Value> reduced =
      dependentsOf(block, llvm::to_vector_of<Value>(block.getOps<ReduceOp>()));
  auto takesOver = [&](Operation *user) {
    Operation *op = block.findAncestorOpInBlock(*user);
    return op->getNumResults() == 0 || changing.contains(op->getResult(0));
  };
  SmallVector<Value> found;
  for (Operation &op : block)
    for (Value value : op.getResults())
      if (reduced.contains(value) && !changing.contains(value) &&
          llvm::any_of(value.getUsers(), takesOver))
        found.push_back(value);
  return found;
}

std::optional<unsigned> rowDimensionOf(MapOp map) {
  auto reductions = map.getOps<ReduceOp>();
  for (unsigned dim = map.getNumOperands(); dim-- > 0 && !reductions.empty();) {
    if (matchPattern(map.getOperand(dim), m_One()))
      continue;
    DenseSet<Value> changing = dependentsOf(*map.getBody(), map.getBody()->getArgument(dim));
    if (llvm::any_of(reductions, [&](ReduceOp each) { return changing.contains(each); }))
      break;
    return dim;
  }
  return std::nullopt;
}

} // namespace fly
