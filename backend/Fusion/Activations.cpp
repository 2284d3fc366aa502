#include "Fusion/Activations.h"

namespace fly::graph {
namespace {

/// The op that a value comes from, inside its node if it has one, if it only views or converts.
Operation *viewOrCastBehind(Value value) {
  if (auto node = value.getDefiningOp<NodeOp>())
    value = node.getYielded().front();
  Operation *op = value.getDefiningOp();
  return isa<ReshapeOp, PermuteOp, SliceOp, ConvertOp>(op) && isTensor(op->getOperand(0)) ? op
                                                                                          : nullptr;
}

Value withoutReshapes(Value value) {
  while (auto reshape = dyn_cast_if_present<ReshapeOp>(viewOrCastBehind(value)))
    value = reshape.getSource();
  return value;
}

/// Each call of `linear` flattens and casts its activations anew.
bool areEqual(Value left, Value right) {
  while (left.getType() == right.getType()) {
    left = withoutReshapes(left);
    right = withoutReshapes(right);
    if (left == right)
      return true;
    Operation *op = viewOrCastBehind(left), *other = viewOrCastBehind(right);
    if (!op || !other || left.getType() != right.getType() || op->getName() != other->getName() ||
        op->getAttrDictionary() != other->getAttrDictionary())
      return false;
    left = op->getOperand(0);
    right = other->getOperand(0);
  }
  return false;
}

} // namespace

Value originOfActivations(ProductOp product) {
  Value value = product.getActivations();
  while (Operation *op = viewOrCastBehind(value))
    value = op->getOperand(0);
  return value;
}

bool shareActivations(Node *node, Node *other) {
  return inOnePass(node, other) && node->product.getWeight() == other->product.getWeight() &&
         node->product.getNarrow() == other->product.getNarrow() &&
         areEqual(node->product.getActivations(), other->product.getActivations());
}

} // namespace fly::graph
