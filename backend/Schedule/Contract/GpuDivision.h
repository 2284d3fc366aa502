// How the work of a product is divided among a GPU's blocks, waves and lanes.
//
// In one turn each lane takes one tile of terms from each of its rows. The lanes of a line, and
// then the waves along the terms, take neighbouring tiles, so a block reads a long stretch of each
// row.
#pragma once

#include "Schedule/Blocking.h"
#include "Schedule/Contract/Product.h"

namespace fly {

struct GpuDivision {
  GpuDivision(Product &product, const Blocking &blocking, TermPlan plan)
      : product(product), kernel(product.kernel), blocking(blocking), unit(blocking.unit),
        plan(std::move(plan)) {}

  IndexExpr blocks() const { return fly::product(grid()); }
  /// At the typical batch, if no other size is open.
  std::optional<int64_t> typicalBlocks() const {
    std::optional<int64_t> others = fly::product(ArrayRef(grid()).drop_back()).asConstant();
    if (!others)
      return std::nullopt;
    return *others * llvm::divideCeilSigned<int64_t>(product.op.getTypicalM(), blocking.columns);
  }
  int64_t threads() const {
    return blocking.rowWaves * blocking.termWaves * kernel.machine.waveSize;
  }
  int64_t tilesInTurn() const { return blocking.termWaves * unit.slots; }
  /// Of one block.
  int64_t turns() const {
    return llvm::divideCeilSigned(plan.tiles(), tilesInTurn() * product.splits());
  }
  int64_t columnTiles() const { return llvm::divideCeilSigned(blocking.columns, unit.columns); }
  int64_t rowsInLane() const { return blocking.rowTiles * unit.rowsPerLine; }
  int64_t elementBytes() const { return product.operandType().getWidth() / 8; }
  /// Which of a turn's tiles this lane takes.
  IndexExpr tileInTurn() const { return termWave * unit.slots + slot; }

  /// A lane's sums are listed by accumulator, then by tile of rows, then by tile of columns.
  int64_t sumTiles() const { return product.accumulators() * blocking.rowTiles * columnTiles(); }
  int64_t sumTile(int64_t accumulator, int64_t rowTile, int64_t columnTile) const {
    return (accumulator * blocking.rowTiles + rowTile) * columnTiles() + columnTile;
  }

  /// Emits where this thread stands, for a block below `blocks()`.
  void locate(Value block);

  Product &product;
  ScheduledKernel &kernel;
  const Blocking blocking;
  const MatrixUnit unit;
  const TermPlan plan;

  /// The block's first output.
  Place corner;
  /// Which split of the terms it has, and the turns that earlier ones take.
  IndexExpr split, firstTurn;
  IndexExpr thread, rowWave, termWave, line, inLine, slot;
  /// Of this lane.
  Indices rows;

private:
  Indices grid() const;
};

} // namespace fly
