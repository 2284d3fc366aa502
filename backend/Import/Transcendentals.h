// Transcendental functions as plain arithmetic, which is the same on every target.
//
// Each is within one unit in the last place of its true value, so it keeps our bound whichever
// library eager calls. That comes from working in a wider float than the result's, where a Taylor
// series is enough. Only `exp` and `exp2`, the commonest, are arranged to need no wider one.
//
// MLIR's own approximations work in `f32` throughout, and are not that close.
#pragma once

#include "Dialect/Builder.h"
#include "Dialect/Graph.h"

namespace fly {

/// What a result must be good for. `QuickHalf` may use a GPU's own approximations, whose last bits
/// differ between chips, as those of a product's sums do.
enum class Accuracy : uint8_t { Single, Half, QuickHalf };

/// Takes and gives `f32`.
Value importTranscendental(Builder &builder, graph::Function function, Accuracy accuracy,
                           ArrayRef<Value> operands);

} // namespace fly
