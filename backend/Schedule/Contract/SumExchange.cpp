#include "Schedule/Contract/SumExchange.h"

namespace fly {

SumExchange::SumExchange(const GpuDivision &work, int64_t spareBytes)
    : work(work),
      tilesInRound(std::clamp<int64_t>(spareBytes / tileBytes(), 1, work.columnTiles())) {}

/// A matrix instruction adds up its slots by itself.
int64_t SumExchange::shares() const {
  return work.blocking.instruction ? work.blocking.termWaves : work.tilesInTurn();
}

int64_t SumExchange::tileBytes() const {
  return work.product.accumulators() * shares() * work.unit.columns * rowStride() * 4;
}

IndexExpr SumExchange::sumAt(int64_t accumulator, const IndexExpr &share, const IndexExpr &column,
                             const IndexExpr &row) const {
  IndexExpr matrix = share + accumulator * shares();
  return ((matrix * tilesInRound * work.unit.columns + column) * rowStride() + row) * 4;
}

void SumExchange::write(Value shared, Value sums, int64_t accumulator, int64_t rowTile,
                        int64_t columnTile) const {
  const MatrixUnit &unit = work.unit;
  Builder &b = work.kernel.b;
  int64_t sumsInRow = unit.sumsPerLane / unit.rowsPerLine;
  IndexExpr share = work.blocking.instruction ? work.termWave : work.tileInTurn();
  for (int64_t position = 0; position < unit.sumsPerLane; ++position) {
    IndexExpr other = work.inLine * unit.laneStep + position % sumsInRow * unit.sumStep;
    auto [rowLine, column] =
        unit.lanesShareRows ? std::pair(work.line, other) : std::pair(other, work.line);
    IndexExpr row = (work.rowWave * unit.lines + rowLine) * work.rowsInLane() +
                    rowTile * unit.rowsPerLine + position / sumsInRow;
    IndexExpr offset = sumAt(accumulator, share, column + columnTile * unit.columns, row);
    WriteOp::create(b, b.asBits(b.lane(sums, position)), shared,
                    work.kernel.emit(offset.withoutConstant()), offset.getConstant(), 4);
  }
}

Value SumExchange::addShares(Value shared, int64_t accumulator, const IndexExpr &column,
                             const IndexExpr &row) const {
  Builder &b = work.kernel.b;
  Value total, offset = work.kernel.emit(sumAt(0, 0, column, row));
  for (int64_t share = 0; share < shares(); ++share) {
    Value bits = ReadOp::create(b, b.getI32Type(), shared, offset,
                                sumAt(accumulator, share, 0, 0).getConstant(), 4);
    Value sum = b.bitcast(bits, b.getF32Type());
    total = total ? b.binary<arith::AddFOp>(total, sum) : sum;
  }
  return total;
}

Indices SumExchange::outputsFrom(int64_t first) const {
  int64_t tiles = std::min(tilesInRound, work.columnTiles() - first);
  return {std::min(tiles * work.unit.columns, work.blocking.columns), work.blocking.rows()};
}

Place SumExchange::placeOf(int64_t first, const Indices &at) const {
  const Place &corner = work.corner;
  return {corner.batch, corner.row + at[1], corner.column + first * work.unit.columns + at[0]};
}

void SumExchange::readAhead(Epilogue &epilogue) {
  // Each takes a register for the whole of the main loop.
  constexpr int64_t kMostReads = 12;
  Indices shape = outputsFrom(0);
  int64_t outputs = product(shape).getConstant();
  auto reads = static_cast<int64_t>(llvm::range_size(work.product.op.getEpilogue().getOps<LoadOp>()));
  if (tilesInRound < work.columnTiles() || reads == 0 ||
      reads * llvm::divideCeilSigned(outputs, work.threads()) > kMostReads)
    return;
  for (int64_t first = 0; first < outputs; first += work.threads()) {
    Indices at = delinearize(work.kernel.clampBelow(work.thread + first, outputs), shape);
    ahead.emplace_back(at, &epilogue.readAhead(placeOf(0, at)));
  }
}

void SumExchange::emit(Value shared, ArrayRef<Value> sums, Epilogue &epilogue) const {
  ScheduledKernel &kernel = work.kernel;
  for (int64_t first = 0; first < work.columnTiles(); first += tilesInRound) {
    int64_t tiles = std::min(tilesInRound, work.columnTiles() - first);
    BarrierOp::create(kernel.b);
    for (int64_t accumulator = 0; accumulator < work.product.accumulators(); ++accumulator)
      for (int64_t columnTile = 0; columnTile < tiles; ++columnTile)
        for (int64_t rowTile = 0; rowTile < work.blocking.rowTiles; ++rowTile)
          write(shared, sums[work.sumTile(accumulator, rowTile, first + columnTile)], accumulator,
                rowTile, columnTile);
    BarrierOp::create(kernel.b);

    auto finish = [&](const Indices &at, DecodeEmitter *prepared) {
      epilogue.emit(
          placeOf(first, at),
          [&](int64_t accumulator) { return addShares(shared, accumulator, at[0], at[1]); }, prepared);
    };
    Indices shape = outputsFrom(first);
    IndexExpr outputs = product(shape);
    for (auto [turn, output] : llvm::enumerate(ahead))
      kernel.ifThen(kernel.isBelow(kernel.emit(work.thread), outputs - turn * work.threads()),
                    [&] { finish(output.first, output.second); });
    if (!ahead.empty())
      continue;
    Value begin = kernel.emit(work.thread), end = kernel.emit(outputs);
    kernel.loop(begin, end, work.threads(), {}, [&](Value output, ValueRange) {
      finish(delinearize(kernel.bindCounter(output, outputs), shape), nullptr);
      return SmallVector<Value>();
    });
  }
}

} // namespace fly
