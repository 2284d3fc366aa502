#pragma once

#include "Prelude.h"
#include "Support/DType.h"

#include "Dialect/GraphDialect.h.inc"
#include "Dialect/GraphEnums.h.inc"
#define GET_TYPEDEF_CLASSES
#include "Dialect/GraphTypes.h.inc"
#define GET_ATTRDEF_CLASSES
#include "Dialect/GraphAttributes.h.inc"
#define GET_OP_CLASSES
#include "Dialect/GraphOps.h.inc"

namespace fly::graph {

using Shape = SmallVector<AffineExpr, 4>;

inline bool isTensor(Value value) { return isa<TensorType>(value.getType()); }
inline TensorType typeOf(Value tensor) { return cast<TensorType>(tensor.getType()); }
inline ArrayRef<AffineExpr> shapeOf(Value tensor) { return typeOf(tensor).getSizes(); }
/// Of a tensor or a number.
const DType &dtypeOf(Value value);

/// What a kernel stores for one of its results: the piece of a `graph.put`, or else all of it.
inline Value storedFor(Value result) {
  auto put = result.getDefiningOp<PutOp>();
  return put ? put.getPiece() : result;
}

std::optional<int64_t> constantOf(AffineExpr size);
inline bool isOne(AffineExpr size) { return constantOf(size) == 1; }
AffineExpr productOf(ArrayRef<AffineExpr> sizes, MLIRContext *context);

} // namespace fly::graph
