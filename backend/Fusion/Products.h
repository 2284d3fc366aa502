// What the two passes over products share.
#pragma once

#include "Dialect/Graph.h"

namespace fly::graph {

inline bool canMultiply(const DType &dtype) { return dtype.isFloat() && dtype.bytes <= 4; }

/// The value from outside its node that an operand of a product is, or is a view or a cast of.
inline Value sourceOfOperand(ProductOp product, unsigned position) {
  Value value = product.getOperand(position);
  while (value.getParentBlock() == product->getBlock())
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

} // namespace fly::graph
