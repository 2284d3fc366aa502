#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// Blocks with the same weights run together, and share them in the cache.
Indices GpuDivision::grid() const {
  return {product.batches, product.rows.ceilDiv(blocking.rows()), product.splits(),
          product.columns.ceilDiv(blocking.columns)};
}

void GpuDivision::locate(Value block) {
  // A counter of its own, so that nothing is divided again.
  auto named = [&](const IndexExpr &value, int64_t extent) {
    return kernel.bindCounter(kernel.emit(value), extent);
  };
  Builder &b = kernel.b;
  Indices inGrid = delinearize(kernel.bindCounter(block, blocks()), grid());
  corner = {inGrid[0], inGrid[1] * blocking.rows(), inGrid[3] * blocking.columns};
  split = inGrid[2];
  firstTurn = split * turns();

  int64_t wave = kernel.machine.waveSize, lanesInLine = wave / unit.lines;
  thread = kernel.bindCounter(kernel.toIndex(ThreadIdOp::create(b)), threads());
  Indices at = delinearize(thread, {blocking.termWaves, blocking.rowWaves, wave});
  termWave = named(at[0], blocking.termWaves);
  if (blocking.grouped() && blocking.termWaves > 1)
    termWave = kernel.bindCounter(
        kernel.toIndex(UniformOp::create(b, b.resize(kernel.emit(termWave), 32))),
        blocking.termWaves);
  rowWave = named(at[1], blocking.rowWaves);
  line =
      named(unit.lanesShareRows ? at[2].floorDiv(lanesInLine) : at[2].mod(unit.lines), unit.lines);
  inLine =
      named(unit.lanesShareRows ? at[2].mod(lanesInLine) : at[2].floorDiv(unit.lines), lanesInLine);
  slot = inLine.mod(unit.slots);
  rows = product.rowsOfGroup((inGrid[1] * blocking.rowWaves + rowWave) * unit.lines + line,
                             rowsInLane());
}

} // namespace fly
