#pragma once

#include "Dialect/TileOps.h"
#include "Support/DType.h"

namespace fly {

/// The one map from a storage type to the type of a value loaded from it: `ui8` and `i8` both give
/// `i8`, and an 8-bit float or a packed byte gives its bit pattern.
Type toSSAValueType(Type storage);

/// The bytes that one element of a tensor or pointer takes.
unsigned elementBytes(Value bufferOrPointer);

/// The length of a vector type, or 1.
unsigned laneCount(Type type);

/// The width of a scalar type or of a vector's element. `index` counts as 64.
unsigned elementBits(Type type);

/// The bits of a whole scalar or vector.
inline unsigned totalBits(Type type) { return laneCount(type) * elementBits(type); }

/// What each index argument of a map's, reduction's or product's region stays below.
SmallVector<Value> extentsOf(Region &region);

} // namespace fly

#include "Dialect/FlyDialect.h.inc"
#include "Dialect/FlyEnums.h.inc"
#define GET_TYPEDEF_CLASSES
#include "Dialect/FlyTypes.h.inc"
#define GET_OP_CLASSES
#include "Dialect/FlyOps.h.inc"
