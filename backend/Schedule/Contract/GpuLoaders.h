// How each operand of a GPU's product gets to the matrix instruction. Both are in words of `i32`.
#pragma once

#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// `lanes` terms of a tile of one column, from `first` on. Tiles past the last one are zeros, so
/// their weights do not count.
Value activationWords(Product &product, const TermPlan &plan, const Place &place,
                      const IndexExpr &tile, const IndexExpr &first, int64_t lanes);

/// Brings each turn's activations to the start of shared memory, in the order that the lanes want.
class ActivationSource {
public:
  explicit ActivationSource(const GpuDivision &work) : work(work) {}
  virtual ~ActivationSource() = default;
  ActivationSource(const ActivationSource &) = delete;
  ActivationSource &operator=(const ActivationSource &) = delete;

  virtual int64_t sharedBytes() const = 0;
  /// Before the main loop, and before and after a turn's products.
  virtual void begin() {}
  virtual void acquire(const IndexExpr &turn) const = 0;
  virtual void release(const IndexExpr & /*turn*/) const {}

  /// For a group of waves: where its activations start, and how far from there each word of a tile
  /// lies for all columns and slots.
  virtual IndexExpr startOfGroup(const IndexExpr &turn) const = 0;
  virtual int64_t displacementOf(int64_t word) const = 0;

protected:
  const GpuDivision &work;
};

/// The block runs the prologue itself. There are two buffers, so one barrier a turn is enough.
class ActivationLoader : public ActivationSource {
public:
  /// What a lane reads or writes at once.
  static constexpr int64_t kPieceBytes = 16, kPieceWords = 4;

  explicit ActivationLoader(const GpuDivision &work);

  int64_t sharedBytes() const override { return 2 * turnBytes; }
  void acquire(const IndexExpr &turn) const override;
  IndexExpr startOfGroup(const IndexExpr &turn) const override;
  int64_t displacementOf(int64_t word) const override;

  /// Some pieces of this lane's tile.
  Value read(const IndexExpr &turn, int64_t columnTile, int64_t firstPiece, int64_t pieces) const;

private:
  IndexExpr stagedAt(const IndexExpr &turn, const IndexExpr &tile, const IndexExpr &piece,
                     const IndexExpr &column) const;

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
