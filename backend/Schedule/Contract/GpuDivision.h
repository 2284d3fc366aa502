// How the work of a product is divided among a GPU's blocks, waves and lanes.
//
// In one turn each lane takes one tile of terms from each of its rows. The lanes of a line, and
// then the waves along the terms, take neighbouring tiles, so a block reads a long stretch of each
// row.
#pragma once

#include "Schedule/Blocking.h"
#include "Schedule/Contract/Product.h"

namespace fly {

/// What a block works on in one pass through its main loop.
struct Turn {
  /// Its number among the block's turns, and among those that add up these outputs.
  IndexExpr ofBlock, ofOutputs;
  /// The outputs, in blocks of rows and in panels.
  IndexExpr batch, rowBlock, panel;
};

/// Each block has outputs of its own. `GpuStreams` is the other way.
struct GpuDivision {
  GpuDivision(Product &product, const Blocking &blocking, TermPlan plan)
      : product(product), kernel(product.kernel), blocking(blocking), unit(blocking.unit),
        plan(std::move(plan)) {}
  virtual ~GpuDivision() = default;
  GpuDivision(const GpuDivision &) = delete;
  GpuDivision &operator=(const GpuDivision &) = delete;

  virtual IndexExpr blocks() const { return fly::product(grid()); }
  /// At the typical batch, if no other size is open.
  virtual std::optional<int64_t> typicalBlocks() const;
  int64_t threads() const {
    return blocking.rowWaves * blocking.termWaves * kernel.machine.waveSize;
  }
  int64_t tilesInTurn() const { return blocking.termWaves * unit.slots; }
  /// That add up one output.
  int64_t turns() const {
    return llvm::divideCeilSigned(plan.tiles(), tilesInTurn() * product.splits());
  }
  int64_t columnTiles() const { return llvm::divideCeilSigned(blocking.columns, unit.columns); }
  int64_t rowsInLane() const { return blocking.rowsInLane; }
  /// Through all accumulators.
  int64_t rowTiles() const { return blocking.rowTiles(product.accumulators()); }
  /// Of each row, in one tile of columns.
  int64_t sumsInRow() const { return unit.sumsPerLane / unit.rowsPerLine; }
  /// A lane's bytes of staged activations in one turn, for each column.
  int64_t tileBytes() const { return product.stagedTileBytes(plan.tileSize()); }
  /// Which of a turn's tiles this lane takes.
  IndexExpr tileInTurn() const { return termWave * unit.slots + slot; }

  /// A lane's sums are listed by tile of rows, and then by tile of columns.
  int64_t sumTiles() const { return rowTiles() * columnTiles(); }
  /// The `position`-th sum in a tile of columns, of `count` of a lane's rows from `row` on.
  Value pickSums(ArrayRef<Value> sums, int64_t accumulator, int64_t row, int64_t count,
                 int64_t columnTile, int64_t position) const;

  Value hasWork(Value block) const;
  /// Emits where this thread stands, for a block that has work.
  void locate(Value block);
  /// For a number below `turnsOfBlock`.
  virtual Turn turnAt(const IndexExpr &number) const;
  /// A later turn of the same outputs.
  virtual Turn after(const Turn &first, const IndexExpr &count) const;

  /// Builds a lane's sums over some turns of the same outputs.
  using Multiply = function_ref<SmallVector<Value>(const Turn &first, const IndexExpr &count)>;
  using Finish = function_ref<void(const Place &corner, ArrayRef<Value> sums)>;
  /// Builds all of the block's turns, and finishes each tile of outputs that is its own.
  virtual void emitTiles(Multiply multiply, Finish finish) const;

  /// The first output of a turn, and this lane's rows in it.
  Place cornerOf(const Turn &turn) const;
  Indices rowsOf(const Turn &turn) const { return rowsOf(turn, line); }
  Indices rowsOf(const Turn &turn, const IndexExpr &ofLine) const;
  /// The line of weights and the column, in the unit's tile, of one of this lane's sums.
  std::pair<IndexExpr, IndexExpr> placeOfSum(int64_t position) const;

  Product &product;
  ScheduledKernel &kernel;
  const Blocking blocking;
  const MatrixUnit unit;
  const TermPlan plan;

  IndexExpr turnsOfBlock, split;
  IndexExpr thread, rowWave, termWave, line, inLine, slot;

protected:
  virtual void locateBlock(const IndexExpr &block);
  /// After the block's last turn, unless `overlapLaunches` moves it up.
  void admitNext() const;
  IndexExpr rowBlocks() const { return product.rows.ceilDiv(blocking.rows()); }
  IndexExpr panels() const { return product.columns.ceilDiv(blocking.columns); }
  /// A counter of its own, so that nothing is divided again.
  IndexExpr named(const IndexExpr &value, const IndexExpr &extent) const {
    return kernel.bindCounter(kernel.emit(value), extent);
  }

private:
  Indices grid() const;

  Turn firstTurn;
};

} // namespace fly
