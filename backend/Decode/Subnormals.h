// A product may skip a weight's last rounding, or do it by a shortcut, since half a unit in the
// last place is inside its bound. That is not so for a subnormal weight, which has fewer places.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

/// An n for which the float is always a multiple of 2^n.
int knownStep(DecodeEmitter &terms, Value value, int depth = 0);

/// The float, or NaN if it is not zero and its size is below the limit.
Value nanIfBelow(Builder &b, Value real, double limit);

/// Whether the rounding may change a value that is subnormal in its result's type. A whole number
/// times a scale of that type, say, is a multiple of its smallest step already.
bool roundsSubnormals(DecodeEmitter &terms, arith::TruncFOp rounding);

/// What is rounded, but NaN wherever its scale is small enough for it to be subnormal. Null unless
/// it is a function of a code times a scale that the lanes share, and such scales are rare.
Value nanIfSubnormal(DecodeEmitter &terms, arith::TruncFOp rounding);

} // namespace fly
