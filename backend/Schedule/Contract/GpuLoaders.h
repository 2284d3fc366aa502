// How each operand of a GPU's product gets to the matrix instruction. Both are in words of `i32`.
#pragma once

#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// Activations go through shared memory, in the order that the lanes want. There are two buffers,
/// so one barrier a turn is enough.
class ActivationLoader {
public:
  /// What a lane reads or writes at once.
  static constexpr int64_t kPieceBytes = 16, kPieceWords = 4;

  explicit ActivationLoader(const GpuDivision &work);

  int64_t sharedBytes() const { return 2 * turnBytes; }

  /// Runs the prologue for a turn of the whole block.
  void stage(Value shared, const IndexExpr &turn) const;
  /// Some pieces of this lane's tile.
  Value read(Value shared, const IndexExpr &turn, int64_t columnTile, int64_t firstPiece,
             int64_t pieces) const;

  /// For a group of waves: where its activations start, and how far from there each word of a tile
  /// lies for all columns and slots.
  IndexExpr startOfGroup(const IndexExpr &turn) const;
  int64_t displacementOf(int64_t word) const;

private:
  IndexExpr stagedAt(const IndexExpr &turn, const IndexExpr &tile, const IndexExpr &piece,
                     const IndexExpr &column) const;

  const GpuDivision &work;
  int64_t piecesInTile, pieceStride, turnBytes;
};

/// Weights go from device memory straight to the lane that decodes them, as the long side of the
/// matrix instruction.
class WeightLoader {
public:
  explicit WeightLoader(const GpuDivision &work);

  /// `count` terms of a tile, from `first` on: by accumulator, and then for each row of this lane.
  SmallVector<Value> decode(const IndexExpr &tile, int64_t first, int64_t count);

  /// Whether a weight that has been decoded may not be finite where the prologue's is.
  bool mayOverflow() const { return overflows; }

private:
  const GpuDivision &work;
  SmallVector<Value, 2> weights;
  bool overflows = false;
};

} // namespace fly
