// A work item is a few rows times a few columns, whose sums stay in registers. A thread first
// copies its columns, as float32 and in the order of the lanes, and then walks over its rows.
#include "Schedule/Contract/CpuLoops.h"
#include "Schedule/Contract/CpuWeights.h"
#include "Schedule/Contract/Epilogue.h"
#include "Schedule/Contract/RowPrefetch.h"
#include "Schedule/Schedule.h"

namespace fly {
namespace {

constexpr int64_t kTermsInCheck = 32, kMaxRows = 4;

class CpuProduct {
public:
  CpuProduct(Product &product, TermPlan terms)
      : product(product), kernel(product.kernel), b(kernel.b), plan(std::move(terms)),
        epilogue(product, plan), width(std::min(kernel.machine.vectorFloats, plan.lanes())) {
    int64_t registers = kernel.machine.vectorRegisters;
    columns = std::min<int64_t>(product.typicalColumns(), registers / 4);

    DecodeEmitter probe = product.probe(plan);
    int64_t termsInAddition = plan.lanes();
    for (Factor weight : product.weights) {
      weights.push_back(unrounded(probe, weight.wide));
      bool scalesSums = scaleOfSums(probe, weights.back());
      lifts |= scalesSums || weights.back() != weight.wide;
      termsInAddition = std::min<int64_t>(termsInAddition, scalesSums ? plan.lanes() : width);
    }
    // No shares of other threads are added on, which leaves room for a chain of twice the length.
    tilesInPart = 2 * longestChain(product.operandType()) * termsInAddition / plan.tileSize();
    bool inPlanes = looksUpInPlanes(probe, weights.front()) ||
                    (columns == 1 && joinsLongCode(probe, weights.front()));
    plan.order = cheapestOrder(probe, weights.front());
    if (lifts)
      epilogue.doubtSums(product.planTerms(kTermsInCheck).value_or(plan).tiling, kTinyResult);

    // Planes and their tables take registers that the sums of more rows would need.
    rows = std::min<int64_t>(registers * 3 / 4 / (columns + 1), inPlanes ? kMaxRows / 2 : kMaxRows);
    rows = std::max<int64_t>(rows / product.accumulators(), 1);
    sumsAt = columns * plan.tiles() * plan.tileSize() * 4;
  }

  void run() {
    kernel.reserveShared(sumsAt + sumCount() * 4);
    finishWithItems(
        product, rows, columns, sumsAt / 4 * rows * product.accumulators(),
        [&](const Place &corner) { stageColumns(corner); },
        [&](const Place &corner, const IndexExpr &group) {
          storeSums(corner, sumTiles(corner.batch, product.rowsOfGroup(group, rows)));
        });
  }

private:
  using Sums = SmallVector<Value>;

  /// Sums are listed by accumulator, then by row, then by column.
  int64_t sumCount() const { return product.accumulators() * rows * columns; }

  /// Each run of terms has its columns one after the other.
  IndexExpr stagedAt(const IndexExpr &tile, int64_t run, const IndexExpr &column) const {
    return ((tile * plan.tileSize() + run) * columns + column * plan.lanes()) * 4;
  }

  void stageColumns(const Place &corner) {
    product.statistics.emit(product, corner, columns);
    forEachBelow(kernel, columns * plan.tiles(), [&](const IndexExpr &job) {
      Indices at = delinearize(job, {columns, plan.tiles()});
      Place place = {corner.batch, 0, kernel.clampBelow(corner.column + at[0], product.columns)};
      for (int64_t run = 0; run < plan.tileSize(); run += plan.lanes()) {
        Value values = product.emitActivations(
            product.activation.wide, place, plan.termsAt(at[1], run, plan.lanes()), plan.lanes());
        if (lifts)
          values = b.binary<arith::MulFOp>(values, b.real(b.getF32Type(), kLift));
        WriteOp::create(b, b.asBits(values), kernel.shared,
                        kernel.emit(stagedAt(at[1], run, at[0])), 0, width * 4);
      }
    });
  }

  Sums addTile(const IndexExpr &batch, ArrayRef<IndexExpr> at, const IndexExpr &tile, Sums sums) {
    std::vector<Run> runs;
    for (int64_t run = 0; run < plan.tileSize(); run += plan.lanes())
      runs.push_back({plan.termsAt(tile, run, plan.lanes())});
    std::vector<std::unique_ptr<DecodeEmitter>> acrossRuns;
    for (const IndexExpr &row : at)
      acrossRuns.emplace_back(
          new auto(product.weightsAt({batch, row}, firstOfEach(runs).front(), runs.size())));

    for (auto [position, run] : llvm::enumerate(runs)) {
      for (int64_t row = 0; row < rows; ++row) {
        DecodeEmitter terms = product.weightsAt({batch, at[row]}, run.front(), plan.lanes());
        terms.shareFloatsWith(*acrossRuns[row], position);
        for (auto [accumulator, weight] : llvm::enumerate(weights))
          addRun(terms, weight, stagedAt(tile, position * plan.lanes(), 0),
                 MutableArrayRef(sums).slice((accumulator * rows + row) * columns, columns));
      }
    }
    return sums;
  }

  /// The factor of the weights that the lanes share, if scaling the sums by it is less work.
  OpOperand *scaleOfSums(DecodeEmitter &terms, Value weight) const {
    auto multiply = weight.getDefiningOp<arith::MulFOp>();
    if (multiply && columns < plan.lanes() / width && !terms.tables().plan(weight))
      for (OpOperand &factor : multiply->getOpOperands())
        if (terms.analysis.of(factor.get()).uniform)
          return &factor;
    return nullptr;
  }

  void addRun(DecodeEmitter &terms, Value weight, const IndexExpr &staged,
              MutableArrayRef<Value> sums) {
    OpOperand *factor = lifts ? scaleOfSums(terms, weight) : nullptr;
    if (factor)
      weight = factor->getOwner()->getOperand(1 - factor->getOperandNumber());
    Value decoded = b.broadcast(terms.emit(weight), plan.lanes());
    Value scale = factor ? terms.emit(factor->get()) : Value();
    for (auto [column, sum] : llvm::enumerate(sums)) {
      Value total = scale ? Value() : sum;
      for (int64_t lane = 0; lane < plan.lanes(); lane += width)
        total = multiplyAdd(b, b.slice(decoded, lane, width),
                            readFloats(staged + (column * plan.lanes() + lane) * 4, width), total);
      sum = scale ? multiplyAdd(b, total, b.broadcast(scale, width), sum) : total;
    }
  }

  Value readFloats(const IndexExpr &offset, int64_t lanes) {
    return readOwn(kernel, b.getF32Type(), lanes, offset);
  }

  Sums sumTiles(const IndexExpr &batch, ArrayRef<IndexExpr> at) {
    RowPrefetch nextRows(product, plan, {batch, at.front()}, {.rows = rows, .steps = plan.tiles()});
    Sums zeros(sumCount(), b.zeros(Builder::withLanes(b.getF32Type(), width)));
    return sumSteps(kernel, plan.tiles(), tilesInPart, zeros,
                    [&](const IndexExpr &tile, Sums sums) {
                      nextRows.emitShare(tile);
                      return addTile(batch, at, tile, std::move(sums));
                    });
  }

  void storeSums(const Place &corner, ArrayRef<Value> sums) {
    for (auto [position, sum] : llvm::enumerate(sums))
      WriteOp::create(b, b.asBits(addLanes(b, sum)), kernel.shared, kernel.emit(sumsAt),
                      position * 4, 4);
    forEachBelow(kernel, rows * columns, [&](const IndexExpr &output) {
      Indices at = delinearize(output, {rows, columns});
      Place place = {corner.batch, corner.row + at[0], corner.column + at[1]};
      epilogue.emit(place, [&](int64_t accumulator) {
        Value sum = readFloats((output + accumulator * rows * columns) * 4 + sumsAt, 1);
        return lifts ? b.binary<arith::MulFOp>(sum, b.real(sum.getType(), 1 / kLift)) : sum;
      });
    });
  }

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  TermPlan plan;
  Epilogue epilogue;
  SmallVector<Value, 2> weights;
  /// Whether the activations are staged times `kLift`.
  bool lifts = false;
  /// The lanes of a sum.
  int64_t width;
  int64_t rows, columns, tilesInPart;
  /// The thread's memory holds the columns, and from here on the finished sums.
  int64_t sumsAt;
};

} // namespace

bool scheduleCpuProduct(Product &product) {
  if (scheduleCpuDots(product))
    return true;
  if (product.isExact())
    return false;
  if (scheduleCpuStrips(product))
    return true;
  std::optional<TermPlan> plan = product.planTerms(kTermsInTile);
  if (plan)
    CpuProduct(product, *plan).run();
  return plan.has_value();
}

} // namespace fly
