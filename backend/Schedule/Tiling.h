// Cuts an index space into tiles: the elements that one thread, or one turn of a loop, handles.
//
// First each dimension is written as digits, split wherever the body divides or takes a remainder:
// with 32 weights to a scale and two to a byte, k becomes (group, byte, nibble). Then some digits
// are unrolled, wholly or in part, until a tile loads and stores whole vectors. Inside a tile those
// digits are constants, so the choices that depend on them are made while compiling.
#pragma once

#include "Schedule/ScheduledKernel.h"

namespace fly {

/// The indices of one vector: a `LaneIndex` for each dimension.
using Run = SmallVector<LaneIndex, 4>;

struct Digit {
  size_t dim;
  /// What one step of this digit adds to its dimension.
  IndexExpr weight;
  /// The number of tiles along it, the steps of it in one tile, and where the first tile starts.
  IndexExpr count;
  int64_t unroll = 1;
  IndexExpr start = 0;
};

/// Equal tiles that cover part of an index space.
struct TileSpace {
  size_t rank = 0;
  /// The outermost comes first.
  std::vector<Digit> digits;
  unsigned lanes = 1;
  /// A tile consists of stretches of this many neighbours.
  int64_t span = 1;

  IndexExpr tileCount() const;
  int64_t tileSize() const;
  /// The index of one element of a tile.
  Indices indexOf(const IndexExpr &tile, const IndexExpr &element) const;
  /// The vectors that make up a tile, in order.
  std::vector<Run> runsOf(const IndexExpr &tile) const;
};

struct Tiling {
  TileSpace whole;
  /// The elements that fill no whole tile, one to a tile.
  std::optional<TileSpace> ragged;
};

/// Tiles the index space of a map or reduction. `outer` analyses the values around a reduction.
Tiling planTiles(ScheduledKernel &kernel, Operation *op, LaneAnalysis *outer = nullptr);

/// The spans of a product's tiles must be a multiple of this.
constexpr int64_t kTermPiece = 16;

/// Tiles the last index of a product's prologue, where the others are `fixed`. A tile grows to
/// `elements` if that leaves no terms over.
Tiling planTermTiles(ScheduledKernel &kernel, Region &prologue, ArrayRef<IndexExpr> fixed,
                     int64_t elements);

/// The first index of each run, side by side.
Run firstOfEach(ArrayRef<Run> runs);

/// Every element as a tile of its own.
TileSpace singleElements(ArrayRef<IndexExpr> extents);

} // namespace fly
