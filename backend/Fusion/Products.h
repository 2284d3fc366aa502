// What the passes over products share.
#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

inline bool canMultiply(const DType &dtype) { return dtype.isFloat() && dtype.bytes <= 4; }

/// The value from outside its node that an operand of a product is, or is a view or a cast of.
inline Value sourceOfOperand(ProductOp product, unsigned position) {
  Value value = product.getOperand(position);
  while (value.getParentBlock() == product->getBlock())
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// Of a product whose weights have been found.
inline Value activationsOf(Node *node) {
  return sourceOfOperand(node->product, 1 - node->product.getWeightSide());
}

} // namespace fly::graph
