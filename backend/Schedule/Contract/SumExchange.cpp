#include "Schedule/Contract/SumExchange.h"

namespace fly {
namespace {

constexpr unsigned kMostLanes = 8, kSumsInRead = 4;

} // namespace

SumExchange::SumExchange(const GpuDivision &work, int64_t start, int64_t spareBytes)
    : work(work), start(start),
      hasManyOutputs(work.blocking.rows() % kMostLanes == 0 &&
                     work.blocking.rows() * work.blocking.columns >= kMostLanes * work.threads()),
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

IndexExpr SumExchange::firstRowOf(const IndexExpr &line) const {
  return (work.rowWave * work.unit.lines + line) * work.rowsInLane();
}

void SumExchange::write(ArrayRef<Value> sums, int64_t accumulator, int64_t firstTile,
                        int64_t inRound) const {
  Builder &b = work.kernel.b;
  IndexExpr share = work.blocking.instruction ? work.termWave : work.tileInTurn();
  // A lane's rows are neighbours, so its sums for one column are too.
  int64_t together =
      hasManyOutputs ? std::gcd<int64_t>(work.unit.rowsPerLine, work.rowsInLane()) : 1;
  for (int64_t row = 0; row < work.rowsInLane(); row += together)
    for (int64_t position = 0; position < work.sumsInRow(); ++position) {
      auto [line, column] = work.placeOfSum(position);
      IndexExpr offset =
          sumAt(accumulator, share, column + inRound * work.unit.columns, firstRowOf(line) + row);
      Value own = work.pickSums(sums, accumulator, row, together, firstTile + inRound, position);
      WriteOp::create(b, b.asBits(own), work.kernel.shared,
                      work.kernel.emit(offset.withoutConstant()), start + offset.getConstant(),
                      together * 4);
    }
}

Value SumExchange::addShares(int64_t accumulator, const Indices &at, unsigned lanes) const {
  Builder &b = work.kernel.b;
  unsigned together = std::min(lanes, kSumsInRead);
  Value total, offset = work.kernel.emit(sumAt(0, 0, at[0], at[1]));
  for (int64_t share = 0; share < shares(); ++share) {
    SmallVector<Value> pieces;
    for (unsigned first = 0; first < lanes; first += together)
      pieces.push_back(ReadOp::create(
          b, Builder::withLanes(b.getI32Type(), together), work.kernel.shared, offset,
          start + sumAt(accumulator, share, 0, first).getConstant(), together * 4));
    Value sum = b.bitcast(b.concatenate(pieces), work.product.sumType());
    total = total ? b.plus(total, sum) : sum;
  }
  return total;
}

Indices SumExchange::outputsFrom(int64_t first, unsigned lanes) const {
  int64_t tiles = std::min(tilesInRound, work.columnTiles() - first);
  return {std::min(tiles * work.unit.columns, work.blocking.columns), work.blocking.rows() / lanes};
}

Place SumExchange::placeOf(int64_t first, const Indices &at) const {
  return {corner.batch, corner.row + at[1], corner.column + first * work.unit.columns + at[0]};
}

SumExchange::Job SumExchange::prepare(Epilogue &epilogue, int64_t first, const IndexExpr &output,
                                      unsigned lanes) const {
  Indices shape = outputsFrom(first, lanes);
  Indices at = delinearize(work.kernel.clampBelow(output, product(shape)), shape);
  at[1] = at[1] * lanes;
  return {at, epilogue.reads() > 0 ? &epilogue.readAhead(placeOf(first, at), lanes) : nullptr};
}

void SumExchange::readAhead(const Place &firstOutput, Epilogue &epilogue) {
  // Each takes a register for the whole of the main loop.
  constexpr int64_t kMostReads = 12;
  int64_t outputs = product(outputsFrom(0, 1)).getConstant(), reads = epilogue.reads();
  if (hasManyOutputs || tilesInRound < work.columnTiles() || reads == 0 ||
      reads * llvm::divideCeilSigned(outputs, work.threads()) > kMostReads)
    return;
  corner = firstOutput;
  for (int64_t done = 0; done < outputs; done += work.threads())
    ahead.push_back(prepare(epilogue, 0, work.thread + done, 1));
}

void SumExchange::finishRound(Epilogue &epilogue, int64_t first) const {
  // No read moves past a store, so a thread starts those of several outputs before it ends any.
  constexpr int64_t kMostReadsAtOnce = 4;
  ScheduledKernel &kernel = work.kernel;
  unsigned lanes = epilogue.lanesUpTo(hasManyOutputs ? kMostLanes : 1);
  int64_t outputs = product(outputsFrom(first, lanes)).getConstant(), threads = work.threads();
  auto finish = [&](const IndexExpr &output, ArrayRef<Job> jobs) {
    for (auto [turn, job] : llvm::enumerate(jobs))
      kernel.ifThen(kernel.isBelow(kernel.emit(output), outputs - turn * threads), [&] {
        auto sumOf = [&](int64_t accumulator) { return addShares(accumulator, job.at, lanes); };
        epilogue.emit(placeOf(first, job.at), sumOf, job.ahead, lanes);
      });
  };
  if (!ahead.empty()) {
    finish(work.thread, ahead);
    return;
  }
  int64_t reads = epilogue.reads(), atOnce = 1;
  if (reads > 0 && lanes > 1)
    atOnce = std::max<int64_t>(std::min(kMostReadsAtOnce / reads, outputs / threads), 1);
  Value begin = kernel.emit(work.thread), end = kernel.emit(outputs);
  kernel.loop(begin, end, threads * atOnce, {}, [&](Value counter, ValueRange) {
    IndexExpr output = kernel.bindCounter(counter, outputs);
    finish(output, llvm::map_to_vector<1>(llvm::seq(atOnce), [&](int64_t turn) {
             return prepare(epilogue, first, output + turn * threads, lanes);
           }));
    return SmallVector<Value>();
  });
}

void SumExchange::finishInLanes(ArrayRef<Value> sums, Epilogue &epilogue) const {
  constexpr int64_t kTilesAtOnce = 4;
  for (int64_t first = 0; first < work.columnTiles(); first += kTilesAtOnce) {
    std::vector<Epilogue::Column> columns;
    for (int64_t tile = first; tile < std::min(first + kTilesAtOnce, work.columnTiles()); ++tile)
      for (int64_t position = 0; position < work.sumsInRow(); ++position)
        columns.push_back(
            {corner.column + tile * work.unit.columns + work.placeOfSum(position).second,
             llvm::map_to_vector(llvm::seq(work.product.accumulators()), [&](int64_t accumulator) {
               return work.pickSums(sums, accumulator, 0, work.rowsInLane(), tile, position);
             })});
    epilogue.emitColumns({corner.batch, corner.row + firstRowOf(work.line), columns.front().index},
                         columns);
  }
}

void SumExchange::emit(const Place &firstOutput, ArrayRef<Value> sums, Epilogue &epilogue) {
  corner = firstOutput;
  if (hasManyOutputs && work.rowsInLane() > 1 && work.blocking.sumsInLanes() &&
      epilogue.isShort() && epilogue.lanesUpTo(work.rowsInLane()) == work.rowsInLane()) {
    finishInLanes(sums, epilogue);
    return;
  }
  for (int64_t first = 0; first < work.columnTiles(); first += tilesInRound) {
    int64_t tiles = std::min(tilesInRound, work.columnTiles() - first);
    BarrierOp::create(work.kernel.b);
    for (int64_t accumulator = 0; accumulator < work.product.accumulators(); ++accumulator)
      for (int64_t columnTile = 0; columnTile < tiles; ++columnTile)
        write(sums, accumulator, first, columnTile);
    BarrierOp::create(work.kernel.b);
    finishRound(epilogue, first);
  }
}

} // namespace fly
