// What a CPU's products share: how a vector of weights is cheapest to decode.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

// Skipping a weight's last rounding, and scaling a run's sum, fail near the ends of float32's
// range. With the activations lifted, no sum underflows, and large ones overflow, which shows. So
// do the activations that could make a subnormal weight count in a result that is not tiny.
constexpr double kLift = 0x1p80, kTinyResult = 0x1p-60;

/// Without the last rounding, where a product may skip it.
Value unrounded(DecodeEmitter &terms, Value weight);

/// Whether floats are looked up in planes of bytes, which take many registers.
bool looksUpInPlanes(DecodeEmitter &terms, Value weight);

/// Whether a code is put together from planes, and has more than four bits.
bool joinsLongCode(DecodeEmitter &terms, Value weight);

/// As `TermPlan::order`.
SmallVector<int64_t> cheapestOrder(DecodeEmitter &terms, Value weight);

} // namespace fly
