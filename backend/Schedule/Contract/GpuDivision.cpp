#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// Blocks with the same weights run together, and share them in the cache. Panels of groups come
/// one after the other, so that those not in use are the last blocks.
Indices GpuDivision::grid() const {
  if (product.groups)
    return {panels(), rowBlocks(), 1, 1};
  return {product.batches, rowBlocks(), product.splits(), panels()};
}

std::optional<int64_t> GpuDivision::typicalBlocks() const {
  std::optional<int64_t> others = fly::product(ArrayRef(grid()).drop_back()).asConstant();
  if (!others)
    return std::nullopt;
  return *others * llvm::divideCeilSigned(product.typicalColumns(), blocking.columns);
}

Value GpuDivision::hasWork(Value block) const {
  if (!product.groups)
    return kernel.isBelow(block, blocks());
  return kernel.isBelow(block, kernel.bindCounter(product.groups->panelsInUse(), panels() + 1) *
                                   rowBlocks());
}

void GpuDivision::locateBlock(const IndexExpr &block) {
  Indices at = delinearize(block, grid());
  split = at[2];
  turnsOfBlock = turns();
  firstTurn = {0, split * turns(), at[0], at[1], at[3]};
  if (product.groups) {
    firstTurn.panel = at[0];
    firstTurn.batch = product.groups->leaderOf(at[0]);
  }
}

Turn GpuDivision::turnAt(const IndexExpr &number) const {
  return {number, firstTurn.ofOutputs + number, firstTurn.batch, firstTurn.rowBlock,
          firstTurn.panel};
}

Turn GpuDivision::after(const Turn &first, const IndexExpr &count) const {
  return turnAt(first.ofBlock + count);
}

void GpuDivision::admitNext() const {
  if (kernel.machine.overlapsLaunches)
    AdmitNextOp::create(kernel.b);
}

void GpuDivision::emitTiles(Multiply multiply, Finish finish) const {
  Turn first = turnAt(0);
  SmallVector<Value> sums = multiply(first, turns());
  admitNext();
  finish(cornerOf(first), sums);
}

Place GpuDivision::cornerOf(const Turn &turn) const {
  return {turn.batch, turn.rowBlock * blocking.rows(), turn.panel * blocking.columns};
}

std::pair<IndexExpr, IndexExpr> GpuDivision::placeOfSum(int64_t position) const {
  IndexExpr other = inLine * unit.laneStep + position % sumsInRow() * unit.sumStep;
  return unit.lanesShareRows ? std::pair(line, other) : std::pair(other, line);
}

Value GpuDivision::pickSums(ArrayRef<Value> sums, int64_t accumulator, int64_t row, int64_t count,
                            int64_t columnTile, int64_t position) const {
  int64_t first = accumulator * rowsInLane() + row;
  return kernel.b.fromLanes(llvm::map_to_vector(llvm::seq(first, first + count), [&](int64_t own) {
    return kernel.b.lane(sums[own / unit.rowsPerLine * columnTiles() + columnTile],
                         own % unit.rowsPerLine * sumsInRow() + position);
  }));
}

Indices GpuDivision::rowsOf(const Turn &turn, const IndexExpr &ofLine) const {
  return product.rowsOfGroup((turn.rowBlock * blocking.rowWaves + rowWave) * unit.lines + ofLine,
                             rowsInLane());
}

void GpuDivision::locate(Value block) {
  Builder &b = kernel.b;
  locateBlock(kernel.bindCounter(block, blocks()));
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
}

} // namespace fly
