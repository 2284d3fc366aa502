#include "Fusion/SmallInputs.h"

namespace fly::graph {
namespace {

constexpr size_t kMaxCheapNodes = 8;

bool isCheapAndSmall(const Node *node, const Node *root) {
  return node->hasOnly<NumberOp, IotaOp, ElementwiseOp, ConvertOp, ReshapeOp>() &&
         !node->hasTranscendental() &&
         (isSmall(node->result()) || (node->needsKernel() && node->isGenerator())) &&
         onOneDevice(node, root);
}

/// Whether it is no result of work on other tensors, which would be stored for it all the same.
bool isAtHand(const Node *node) {
  auto opaque = dyn_cast<OpaqueOp>(node->op);
  return opaque && opaque.getInput();
}

} // namespace

bool isSmall(Value tensor) {
  ArrayRef<AffineExpr> shape = shapeOf(tensor);
  return shape.empty() || llvm::all_of(shape.drop_back(), isOne);
}

void inlineSmallInputs(const Dataflow &dataflow, Group &kernel) {
  for (Value input : llvm::to_vector(kernel.inputs)) {
    llvm::SetVector<Node *> behind;
    behind.insert(dataflow.producerOf(input));
    SmallVector<Node *> cheap;
    for (size_t next = 0; next < behind.size() && cheap.size() <= kMaxCheapNodes; ++next) {
      if (isCheapAndSmall(behind[next], kernel.roots.front())) {
        cheap.push_back(behind[next]);
        behind.insert_range(cheap.back()->operands);
      }
    }
    if (cheap.size() + llvm::count_if(behind, isAtHand) == behind.size() &&
        !llvm::all_of(cheap, [](Node *node) { return node->isView(); }))
      for (Node *node : cheap)
        kernel.inlineNode(node, dataflow);
  }
}

} // namespace fly::graph
