#include "Fusion/Gathers.h"

#include "Fusion/CostModel.h"
#include "Fusion/Outliner.h"

#include "mlir/IR/IRMapping.h"

namespace fly::graph {
namespace {

constexpr size_t kMaxEnclosedNodes = 32;

bool isCheap(const Node *node, bool computes) {
  if (!computes)
    return node->hasOnly<ConvertOp, ReshapeOp, PermuteOp, SliceOp, IndexOp>();
  return node->hasOnly<ConvertOp, ReshapeOp, PermuteOp, SliceOp, IndexOp, NumberOp, IotaOp,
                       ElementwiseOp>() &&
         !node->hasTranscendental();
}

/// Whether leaving it out of a kernel may cost one of its own, as a broadcast does.
bool makesCopy(const Node *node) { return !node->isView() || node->has<ConvertOp>(); }

} // namespace

bool hasSingleColumns(ProductOp product) {
  return product.getType().getRank() == 3 && isOne(product.getBatch());
}

void inlineGathers(const Dataflow &dataflow, Group &kernel, const DenseSet<Node *> &claimed,
                   bool computes) {
  // From the last node to the first, so that all of a node's users have been seen.
  auto isLater = [](const Node *left, const Node *right) {
    return left->position > right->position;
  };
  std::set<Node *, decltype(isLater)> pending;
  for (Value input : kernel.inputs)
    pending.insert(dataflow.producerOf(input));
  llvm::SetVector<Node *> enclosed;
  for (auto next = pending.begin(); next != pending.end() && enclosed.size() < kMaxEnclosedNodes;
       ++next) {
    Node *node = *next;
    auto isInside = [&](Node *user) {
      return kernel.nodes.contains(user) || enclosed.contains(user);
    };
    if (isCheap(node, computes) && !claimed.contains(node) &&
        inOnePass(node, kernel.roots.front()) &&
        (node->isGenerator() || llvm::all_of(node->users, isInside))) {
      enclosed.insert(node);
      pending.insert(node->operands.begin(), node->operands.end());
    }
  }
  // Views that lead to no copy stay outside, where they cost nothing.
  DenseSet<Node *> worthIt;
  for (Node *node : llvm::reverse(enclosed))
    if (makesCopy(node) ||
        llvm::any_of(node->operands, [&](Node *each) { return worthIt.contains(each); }))
      worthIt.insert(node);
  Group larger = kernel;
  for (Node *node : enclosed)
    if (worthIt.contains(node))
      larger.inlineNode(node, dataflow);
  if (CostModel::fitsOneLaunch(larger))
    kernel = std::move(larger);
}

void storeCountedIndices(FuncOp function) {
  for (NodeOp node : llvm::to_vector(function.getOps<NodeOp>())) {
    if (node.getOps<ProductOp>().empty() || node.getOps<ReduceOp>().empty())
      continue;
    Value index = (*node.getOps<IndexOp>().begin())->getOperand(1);
    DenseSet<Value> needed = {index};
    SmallVector<Operation *> counting;
    for (Operation &op : llvm::reverse(node.getBody()->without_terminator()))
      if (needed.contains(op.getResult(0))) {
        needed.insert_range(op.getOperands());
        counting.push_back(&op);
      }
    OpBuilder builder(node);
    index.replaceAllUsesWith(
        createNode(builder, node, /*inner=*/true, [&](ImplicitLocOpBuilder &b) {
          IRMapping values;
          for (Operation *op : llvm::reverse(counting))
            b.clone(*op, values);
          return values.lookup(index);
        }));
    for (Operation *op : counting)
      if (op->use_empty())
        op->erase();
  }
}

} // namespace fly::graph
