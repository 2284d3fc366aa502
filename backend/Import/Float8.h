// Conversions of the 8-bit floats in integer arithmetic, so that they agree on every chip.
#pragma once

#include "Dialect/Builder.h"

namespace fly {

/// From the `i8` bit pattern to `f32`.
Value decodeFloat8(Builder &builder, Value bits, const DType &dtype);

/// From `f32` to the `i8` bit pattern, rounding to nearest even. What is too large becomes
/// infinity if the type has one, and otherwise NaN.
///
/// `revised` follows newer PyTorch, where float8_e4m3fn saturates instead, and float8_e8m0fnu
/// rounds a subnormal to the nearest power of two rather than up.
Value encodeFloat8(Builder &builder, Value real, const DType &dtype, bool revised);

} // namespace fly
