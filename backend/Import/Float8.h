// Conversions of the 8-bit floats in integer arithmetic, so that they agree on every chip.
#pragma once

#include "Dialect/Builder.h"

namespace fly {

/// From the `i8` bit pattern to `f32`.
Value decodeFloat8(Builder &builder, Value bits, const DType &dtype);

/// From `f32` to the `i8` bit pattern, rounding to nearest even. What is too large becomes
/// infinity if the type has one, and otherwise NaN or, with `saturate`, the largest value.
Value encodeFloat8(Builder &builder, Value real, const DType &dtype, bool saturate);

} // namespace fly
