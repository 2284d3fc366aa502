// Blocks that stay on the chip and deal out a product's turns evenly (stream-K), so that no last
// round of blocks leaves processors idle, and a block's loads go on from one tile to the next.
//
// A tile is the outputs of a block of rows and a panel. The streams first take whole tiles, in
// step. The last one or two rounds of tiles are cut into equal runs of turns. With 3 streams and 4
// tiles of 3 turns:
//
//   tile     0 0 0 1 1 1 2 2 2 3 3 3
//   stream   0 0 0 0 1 1 1 1 2 2 2 2
//
// A stream that starts inside a tile hands those sums over. The one with the tile's first turn adds
// them to its own in the streams' order, so the result is the same each time.
#pragma once

#include "Schedule/Contract/GpuDivision.h"

namespace fly {

class GpuStreams : public GpuDivision {
public:
  using GpuDivision::GpuDivision;

  IndexExpr blocks() const override { return product.streams(); }
  std::optional<int64_t> typicalBlocks() const override { return product.streams(); }
  Turn turnAt(const IndexExpr &number) const override;
  Turn after(const Turn &first, const IndexExpr &count) const override;
  void emitTiles(Multiply multiply, Finish finish) const override;

private:
  void locateBlock(const IndexExpr &block) override;
  /// Of the first piece that this thread writes as that stream's.
  Value placeOfSums(const IndexExpr &ofStream) const;
  int64_t displacementOf(size_t piece) const;
  void handOver(ArrayRef<Value> sums) const;
  /// Adds the sums of the tile's `missing` last turns.
  SmallVector<Value> takeOver(Value missing, ArrayRef<Value> sums) const;

  IndexExpr stream;
  /// The rounds of whole tiles, their turns in one stream, and the turns of a run.
  Value wholeRounds, wholeTurns, run;
  /// That this stream has a share in.
  Value tilesOfBlock;
};

} // namespace fly
