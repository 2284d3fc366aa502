// For weights whose rows lie side by side in memory, as those of a backward pass do. The lanes then
// take neighbouring rows, and each term's activation is broadcast. A work item is a strip of rows
// times a few columns. Its totals stay in the thread's memory, and grow by a few terms at a time.
#include "Schedule/Contract/CpuLoops.h"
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
                                  product.typicalColumns());
    totalsAt = llvm::alignTo(product.depth * columns * 4, kLanes * 8);

    Place any = {product.anyBelow(product.batches),
                 product.anyBelow(product.rows.floorDiv(rows)) * rows};
    DecodeEmitter probe = weightsAt(any, product.anyBelow(product.depth));
    for (Factor weight : product.weights) {
      weights.push_back(unrounded(probe, weight.wide));
      lifts |= weights.back() != weight.wide;
    }
    order = cheapestOrder(probe, weights.front());
    if (lifts)
      epilogue.doubtSums(plan.tiling, kTinyResult);
  }

  void run() {
    int64_t outputs = product.accumulators() * columns * rows;
    kernel.reserveShared(totalsAt + outputs * 8);
    finishWithItems(
        product, rows, columns, product.depth * outputs,
        [&](const Place &corner) { stageColumns(corner); },
        [&](const Place &corner, const IndexExpr &) {
          sumStrip(corner);
          storeTotals(corner);
        });
  }

private:
  /// By accumulator, and then by column.
  using Sums = SmallVector<Value>;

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
    forEachBelow(kernel, columns, [&](const IndexExpr &column) {
      Place place = {corner.batch, 0, kernel.clampBelow(corner.column + column, product.columns)};
      forEachBelow(kernel, product.depth, [&](const IndexExpr &term) {
        Value value =
            product.emitActivations(product.activation.wide, place, *LaneIndex::of(term), 1);
        if (lifts)
          value = b.binary<arith::MulFOp>(value, b.real(b.getF32Type(), kLift));
        write(value, (term * columns + column) * 4);
      });
    });
  }

  Sums addTerm(const Place &first, const IndexExpr &term, Sums sums) {
    DecodeEmitter run = weightsAt(first, term);
    for (auto [accumulator, weight] : llvm::enumerate(weights)) {
      Value decoded = b.broadcast(run.emit(weight), kLanes);
      for (int64_t column = 0; column < columns; ++column) {
        Value activation = read(b.getF32Type(), 1, (term * columns + column) * 4);
        Value &sum = sums[accumulator * columns + column];
        sum = multiplyAdd(b, decoded, b.broadcast(activation, kLanes), sum);
      }
    }
    return sums;
  }

  void sumStrip(const Place &corner) {
    Type f64 = b.getF64Type(), wide = Builder::withLanes(f64, kLanes);
    int64_t count = product.accumulators() * columns;
    forEachBelow(kernel, count * rows / kLanes,
                 [&](const IndexExpr &run) { write(b.real(wide, 0), totalAt(0, run * kLanes)); });
    SmallVector<int64_t> laneOfRow(kLanes);
    for (int64_t lane = 0; lane < kLanes; ++lane)
      laneOfRow[rowOfLane(lane)] = lane;

    forEachBelow(
        kernel, llvm::divideCeilSigned(product.depth, kTermsInPart), [&](const IndexExpr &part) {
          Value begin = kernel.emit(part * kTermsInPart);
          Value end = b.binary<arith::MinSIOp>(b.add(begin, kTermsInPart), product.depth);
          for (int64_t row = 0; row < rows; row += kLanes) {
            Sums zeros(count, b.real(Builder::withLanes(b.getF32Type(), kLanes), 0));
            Sums sums = kernel.loop(begin, end, 1, zeros, [&](Value term, ValueRange carried) {
              return addTerm({corner.batch, corner.row + row},
                             kernel.bindCounter(term, product.depth), carried);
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
    forEachBelow(kernel, columns * rows, [&](const IndexExpr &output) {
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
