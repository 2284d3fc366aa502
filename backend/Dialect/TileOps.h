// What TileOps.td needs before its ops are declared.
#pragma once

#include "Dialect/MatrixInstructions.h"

namespace fly {

/// Refuses an op that is not inside a scheduled kernel, or that `needsThreads` and has none.
LogicalResult verifyTileLevel(Operation *op, bool needsThreads);

template <typename Op>
struct TileLevel : OpTrait::TraitBase<Op, TileLevel> { // NOLINT(bugprone-crtp-*)
  static LogicalResult verifyTrait(Operation *op) { return verifyTileLevel(op, false); }
};

template <typename Op>
struct OnGpu : OpTrait::TraitBase<Op, OnGpu> { // NOLINT(bugprone-crtp-*)
  static LogicalResult verifyTrait(Operation *op) { return verifyTileLevel(op, true); }
};

} // namespace fly
