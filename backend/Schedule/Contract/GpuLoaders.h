// How each operand of a GPU's product gets to the matrix instruction. Both are in words of `i32`.
#pragma once

#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// The fewest terms that can be staged by themselves.
int64_t stagedRun(const Product &product, const TermPlan &plan);

/// `lanes` terms of a tile of one column, from `first` on, and after a whole tile its scales. Tiles
/// past the last one are zeros, so their weights do not count.
Value activationWords(Product &product, const TermPlan &plan, const Place &place,
                      const IndexExpr &tile, const IndexExpr &first, int64_t lanes);

/// Brings each turn's activations to the start of shared memory, in the order that the lanes want.
///
/// A turn's place holds them by wave along the terms, then by piece of a lane's tile. A piece's
/// columns and slots lie in the order of the lanes that read them, so no two meet in a bank.
class ActivationSource {
public:
  /// What a lane reads or writes at once.
  static constexpr int64_t kPieceBytes = 16, kPieceWords = 4;

  /// `padding` follows the columns of each piece.
  ActivationSource(const GpuDivision &work, int64_t padding);
  virtual ~ActivationSource() = default;
  ActivationSource(const ActivationSource &) = delete;
  ActivationSource &operator=(const ActivationSource &) = delete;

  int64_t sharedBytes() const { return work.blocking.ringTurns * turnBytes; }
  /// Before the main loop, and before and after a turn's products.
  virtual void begin() {}
  virtual void acquire(const Turn &turn) const = 0;
  virtual void release(const Turn & /*turn*/) const {}
  /// All that the producer does, if the blocking has one.
  virtual void produce() const {}

  /// Some pieces of this lane's tile.
  Value read(const Turn &turn, int64_t columnTile, int64_t firstPiece, int64_t pieces) const;
  /// The word of its scales, with a byte for each step.
  Value readScales(const Turn &turn, int64_t columnTile) const;
  /// For a group of waves: where its activations start, and how far from there each word of a tile
  /// lies for all columns and slots.
  IndexExpr startOfGroup(const Turn &turn) const;
  int64_t displacementOf(int64_t word) const;

protected:
  IndexExpr startOf(const Turn &turn) const {
    return turn.ofBlock.mod(work.blocking.ringTurns) * turnBytes;
  }
  IndexExpr stagedAt(const Turn &turn, const IndexExpr &tile, const IndexExpr &piece,
                     const IndexExpr &column) const;

  Value readPiece(const Turn &turn, int64_t columnTile, const IndexExpr &tile,
                  const IndexExpr &piece, unsigned words) const;

  const GpuDivision &work;
  const int64_t piecesInTile, pieceStride, turnBytes;
};

/// The place of a column's slot among those of a piece, for a wave that reads them itself.
IndexExpr placeInPiece(const MatrixUnit &unit, int64_t columns, const IndexExpr &column,
                       const IndexExpr &slot);

/// The block runs the prologue itself. There are two places, so one barrier a turn is enough.
class ActivationLoader : public ActivationSource {
public:
  explicit ActivationLoader(const GpuDivision &work);

  void acquire(const Turn &turn) const override;
};

/// Weights go from device memory straight to the lane that decodes them, as the long side of the
/// matrix instruction.
class WeightLoader {
public:
  explicit WeightLoader(const GpuDivision &work);

  /// `count` terms of this lane's tile, from `first` on: by accumulator, and then for each of its
  /// rows.
  SmallVector<Value> decode(const Turn &turn, const Indices &rows, const IndexExpr &tile,
                            int64_t first, int64_t count);
  /// In the same order, a word of the tile's scales for an instruction that `isScaled`.
  SmallVector<Value> readScales(const Turn &turn, const Indices &rows, const IndexExpr &tile);

  /// Whether a weight that has been decoded may not be finite where the prologue's is.
  bool mayOverflow() const { return overflows; }

private:
  Value decodeRun(size_t accumulator, const Place &place, const LaneIndex &terms, unsigned lanes);

  const GpuDivision &work;
  SmallVector<Value, 2> weights;
  bool overflows = false;
};

} // namespace fly
