// For weights whose rows lie side by side in memory, as those of a backward pass do. The lanes then
// take neighbouring rows, and each term's activation is broadcast. A work item is a strip of rows
// times a few columns. Its totals stay in the thread's memory, and grow by a few terms at a time.
#include "Schedule/Contract/CpuWeights.h"
#include "Schedule/Contract/Epilogue.h"
#include "Schedule/Schedule.h"

namespace fly {
namespace {

constexpr unsigned kLanes = 32;
constexpr int64_t kMostRows = 256, kTermsInPart = 64;

class CpuStrips {
public:
  explicit CpuStrips(Product &product)
      : product(product), kernel(product.kernel), b(kernel.b),
        plan{{singleElements(IndexExpr(product.depth))}}, epilogue(product, plan),
        rows(std::gcd(product.rows.knownDivisor(), kMostRows)) {
    // The sums of a run take half of the registers.
    const Machine &machine = kernel.machine;
    int64_t room = machine.vectorRegisters / 2 * machine.vectorFloats / kLanes;
    columns = std::clamp<int64_t>(llvm::bit_floor<uint64_t>(room / product.accumulators()), 1,
                                  llvm::PowerOf2Ceil(product.op.getTypicalM()));
    totalsAt = llvm::alignTo(product.depth * columns * 4, kLanes * 8);

    auto anyBelow = [&](const IndexExpr &extent) {
      return IndexExpr::counter(kernel.context.newVariable(), extent);
    };
    Place any = {anyBelow(product.batches), anyBelow(product.rows.floorDiv(rows)) * rows};
    DecodeEmitter probe = weightsAt(any, anyBelow(product.depth));
    for (Factor weight : product.weights) {
      weights.push_back(unrounded(probe, weight.wide));
      lifts |= weights.back() != weight.wide;
    }
    order = cheapestOrder(probe, weights.front());
    if (lifts)
      epilogue.doubtSums(plan.tiling, kTinyResult);
  }

  void run() {
    Indices grid = {product.batches, product.columns.ceilDiv(columns), product.rows.floorDiv(rows)};
    IndexExpr items = fly::product(grid);
    kernel.reserveShared(totalsAt + product.accumulators() * columns * rows * 8);
    auto range = WorkRangeOp::create(b);
    Value begin = kernel.toIndex(range.getBegin());
    kernel.loop(begin, kernel.toIndex(range.getEnd()), 1, {}, [&](Value item, ValueRange) {
      Indices at = delinearize(kernel.bindCounter(item, items), grid);
      for (auto [index, extent] : llvm::zip_equal(at, grid))
        index = kernel.bindCounter(kernel.emit(index), extent);
      Place corner = {at[0], at[2] * rows, at[1] * columns};
      kernel.ifThen(b.bitOr(b.compare(Builder::Predicate::eq, item, begin),
                            b.compare(Builder::Predicate::eq, kernel.emit(at[2]), 0)),
                    [&] { stageColumns(corner); });
      sumStrip(corner);
      storeTotals(corner);
      return SmallVector<Value>();
    });
    kernel.finish(items, product.depth * columns * rows * product.accumulators());
  }

private:
  /// By accumulator, and then by column.
  using Sums = SmallVector<Value>;

  void forEach(int64_t count, function_ref<void(IndexExpr)> body) {
    Value begin = kernel.emit(0), end = kernel.emit(count);
    kernel.loop(begin, end, 1, {}, [&](Value position, ValueRange) {
      body(kernel.bindCounter(position, count));
      return SmallVector<Value>();
    });
  }

  int64_t rowOfLane(int64_t lane) const {
    int64_t period = std::ssize(order);
    return lane - lane % period + order[lane % period];
  }

  /// Of a run of rows from `first` on.
  DecodeEmitter weightsAt(const Place &first, const IndexExpr &term) {
    auto run = llvm::map_to_vector(llvm::seq<int64_t>(kLanes),
                                   [&](int64_t lane) { return first.row + rowOfLane(lane); });
    return {kernel,
            kLanes,
            product.op.getRhs(),
            {*LaneIndex::of(first.batch), *LaneIndex::of(run), *LaneIndex::of(term)}};
  }

  Value read(Type type, unsigned lanes, const IndexExpr &offset) {
    unsigned bits = elementBits(type);
    Value words = ReadOp::create(b, Builder::withLanes(b.getI32Type(), lanes * bits / 32),
                                 kernel.shared, kernel.emit(offset), 0, bits / 8);
    return b.bitcast(b.regroup(words, bits), type);
  }

  void write(Value floats, const IndexExpr &offset) {
    WriteOp::create(b, b.regroup(b.asBits(floats), 32), kernel.shared, kernel.emit(offset), 0,
                    elementBits(floats.getType()) / 8);
  }

  /// They are `f64`, so that any number of parts may be added in a row.
  IndexExpr totalAt(const IndexExpr &sum, const IndexExpr &row) const {
    return (sum * rows + row) * 8 + totalsAt;
  }

  void stageColumns(const Place &corner) {
    product.statistics.emit(product, corner, columns);
    forEach(columns, [&](const IndexExpr &column) {
      Place place = {corner.batch, 0, kernel.clampBelow(corner.column + column, product.columns)};
      forEach(product.depth, [&](const IndexExpr &term) {
        Value value =
            product.emitActivations(product.activation.wide, place, *LaneIndex::of(term), 1);
        if (lifts)
          value = b.binary<arith::MulFOp>(value, b.real(b.getF32Type(), kLift));
        write(value, (term * columns + column) * 4);
      });
    });
  }

  Sums addTerm(const Place &first, const IndexExpr &term, Sums sums) {
    constexpr arith::FastMathFlags kContract = arith::FastMathFlags::contract;
    DecodeEmitter run = weightsAt(first, term);
    for (auto [accumulator, weight] : llvm::enumerate(weights)) {
      Value decoded = b.broadcast(run.emit(weight), kLanes);
      for (int64_t column = 0; column < columns; ++column) {
        Value activation = read(b.getF32Type(), 1, (term * columns + column) * 4);
        Value &sum = sums[accumulator * columns + column];
        Value part = arith::MulFOp::create(b, decoded, b.broadcast(activation, kLanes), kContract);
        sum = arith::AddFOp::create(b, part, sum, kContract);
      }
    }
    return sums;
  }

  void sumStrip(const Place &corner) {
    Type f64 = b.getF64Type(), wide = Builder::withLanes(f64, kLanes);
    int64_t count = product.accumulators() * columns;
    forEach(count * rows / kLanes,
            [&](const IndexExpr &run) { write(b.real(wide, 0), totalAt(0, run * kLanes)); });
    SmallVector<int64_t> laneOfRow(kLanes);
    for (int64_t lane = 0; lane < kLanes; ++lane)
      laneOfRow[rowOfLane(lane)] = lane;

    forEach(llvm::divideCeilSigned(product.depth, kTermsInPart), [&](const IndexExpr &part) {
      Value begin = kernel.emit(part * kTermsInPart);
      Value end = b.binary<arith::MinSIOp>(b.add(begin, kTermsInPart), product.depth);
      for (int64_t row = 0; row < rows; row += kLanes) {
        Sums zeros(count, b.real(Builder::withLanes(b.getF32Type(), kLanes), 0));
        Sums sums = kernel.loop(begin, end, 1, zeros, [&](Value term, ValueRange carried) {
          return addTerm({corner.batch, corner.row + row}, kernel.bindCounter(term, product.depth),
                         carried);
        });
        for (auto [position, sum] : llvm::enumerate(sums)) {
          IndexExpr at = totalAt(static_cast<int64_t>(position), row);
          Value more = arith::ExtFOp::create(b, wide, b.pick(sum, laneOfRow));
          write(b.binary<arith::AddFOp>(read(f64, kLanes, at), more), at);
        }
      }
    });
  }

  void storeTotals(const Place &corner) {
    Type f64 = b.getF64Type();
    forEach(columns * rows, [&](const IndexExpr &output) {
      Indices at = delinearize(output, {columns, rows});
      epilogue.emit({corner.batch, corner.row + at[1], corner.column + at[0]}, [&](int64_t which) {
        Value total = read(f64, 1, totalAt(at[0] + which * columns, at[1]));
        if (lifts)
          total = b.binary<arith::MulFOp>(total, b.real(f64, 1 / kLift));
        return Value(arith::TruncFOp::create(b, b.getF32Type(), total));
      });
    });
  }

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  /// Each term is a tile, so none is left over.
  TermPlan plan;
  Epilogue epilogue;
  SmallVector<Value, 2> weights;
  SmallVector<int64_t> order = {0};
  /// Whether the activations are staged times `kLift`.
  bool lifts = false;
  int64_t rows, columns;
  /// The thread's memory holds the activations by term, and from here on the totals.
  int64_t totalsAt;
};

} // namespace

bool scheduleCpuStrips(Product &product) {
  // A step along the rows must move no load further than to its next element.
  auto isNear = [](const RowLoad &load) { return std::abs(load.rowStride) <= 1; };
  if (product.rows.knownDivisor() % kLanes != 0 || !product.isPackedAcrossRows() ||
      !llvm::all_of(product.findRowLoads(), isNear))
    return false;
  CpuStrips(product).run();
  return true;
}

} // namespace fly
