// A work item is a few rows times a few columns, whose sums stay in registers. A thread first
// copies its columns, as float32 and in the order of the lanes, and then walks over its rows.
#include "Schedule/Product.h"
#include "Schedule/Reduction.h"
#include "Schedule/RowPrefetch.h"
#include "Schedule/Schedule.h"

namespace fly {
namespace {

constexpr int64_t kTermsInTile = 256, kMaxRows = 4;

/// Without the last rounding, which a product may skip.
Value unrounded(Value weight) {
  auto extend = weight.getDefiningOp<arith::ExtFOp>();
  auto round = extend ? extend.getIn().getDefiningOp<arith::TruncFOp>() : nullptr;
  return round ? round.getIn() : weight;
}

/// Puts the codes that lie at the same place in neighbouring bytes side by side, so that a vector
/// of them takes one shift.
SmallVector<int64_t> orderByShift(DecodeEmitter &terms, Value weight) {
  Value code = terms.tables().codeOf(weight);
  std::optional<FieldLayout> layout = code ? terms.analysis.fieldsOf(code) : std::nullopt;
  int64_t lanes = terms.analysis.lanes;
  if (!layout || layout->fields.size() != 1)
    return {0};
  const PerLane<int64_t> &positions = layout->fields.front().positions;
  for (int64_t inByte = 2; inByte * terms.kernel.machine.vectorFloats <= lanes; inByte *= 2)
    if (positions[inByte] - positions[0] == 8)
      return llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
        return lane % (lanes / inByte) * inByte + lane / (lanes / inByte);
      });
  return {0};
}

bool looksUpFloats(DecodeEmitter &terms, Value value) {
  if (!value.getType().isF32() || !value.getDefiningOp() || terms.analysis.of(value).uniform)
    return false;
  if (terms.tables().plan(value))
    return true;
  if (Value alias = terms.analysis.of(value).alias)
    return looksUpFloats(terms, alias);
  auto multiply = value.getDefiningOp<arith::MulFOp>();
  return multiply &&
         (terms.analysis.of(multiply.getRhs()).uniform ? looksUpFloats(terms, multiply.getLhs())
                                                       : looksUpFloats(terms, multiply.getRhs()));
}

/// Floats that are looked up in planes of bytes come out with the two halves of the codes taking
/// turns, four at a time. In that order they need no move between the halves of a register.
SmallVector<int64_t> withHalvesInTurn(ArrayRef<int64_t> order) {
  if (order.size() != 32)
    return llvm::to_vector(order);
  return llvm::map_to_vector(
      llvm::seq(32), [&](int lane) { return order[lane / 4 % 2 * 16 + lane / 8 * 4 + lane % 4]; });
}

class CpuProduct {
public:
  CpuProduct(Product &product, TermPlan terms)
      : product(product), kernel(product.kernel), b(kernel.b), weight(unrounded(product.weight)),
        plan(std::move(terms)), width(std::min(kernel.machine.vectorFloats, plan.lanes())) {
    TermEmitter probe = product.probe(plan);
    bool inPlanes = kernel.machine.permutesOnlyBytes && looksUpFloats(probe.terms, weight);
    plan.order = orderByShift(probe.terms, weight);
    if (inPlanes)
      plan.order = withHalvesInTurn(plan.order);
    int64_t registers = kernel.machine.vectorRegisters;
    columns = std::min<int64_t>(llvm::PowerOf2Ceil(*product.op.getBatch()), registers / 4);
    // Planes and their tables take registers that the sums of more rows would need.
    rows = std::clamp<int64_t>(registers * 3 / 4 / (columns + 1), 1,
                               inPlanes ? kMaxRows / 2 : kMaxRows);
    sumsAt = columns * plan.tiles() * plan.tileSize() * 4;
  }

  void run() {
    Indices grid = {product.batches, product.columns.ceilDiv(columns), product.rows.ceilDiv(rows)};
    IndexExpr items = fly::product(grid);
    shared = kernel.allocateShared(sumsAt + rows * columns * 4);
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
      storeSums(corner, sumTiles(corner.batch, product.rowsOfGroup(at[2], rows)));
      return SmallVector<Value>();
    });
    kernel.finish(items, sumsAt / 4 * rows);
  }

private:
  SmallVector<Value> forEach(int64_t count, ValueRange initial,
                             function_ref<SmallVector<Value>(IndexExpr, ValueRange)> body) {
    Value begin = kernel.emit(0), end = kernel.emit(count);
    return kernel.loop(begin, end, 1, initial, [&](Value position, ValueRange carried) {
      return body(kernel.bindCounter(position, count), carried);
    });
  }

  /// Each run of terms has its columns one after the other.
  IndexExpr stagedAt(const IndexExpr &tile, int64_t run, const IndexExpr &column) const {
    return ((tile * plan.tileSize() + run) * columns + column * plan.lanes()) * 4;
  }

  void stageColumns(const Place &corner) {
    forEach(columns * plan.tiles(), {}, [&](const IndexExpr &job, ValueRange) {
      Indices at = delinearize(job, {columns, plan.tiles()});
      Place place = {corner.batch, 0, kernel.clampBelow(corner.column + at[0], product.columns)};
      for (int64_t run = 0; run < plan.tileSize(); run += plan.lanes()) {
        TermEmitter emitter =
            product.emitterAt(place, plan.termsAt(at[1], run, plan.lanes()), plan.lanes());
        Value values = b.broadcast(emitter.terms.emit(product.activation), plan.lanes());
        WriteOp::create(b, b.asBits(values), shared, kernel.emit(stagedAt(at[1], run, at[0])), 0,
                        width * 4);
      }
      return SmallVector<Value>();
    });
  }

  /// `sums` are by row, and then by column.
  SmallVector<Value> addTile(const IndexExpr &batch, ArrayRef<IndexExpr> at, const IndexExpr &tile,
                             SmallVector<Value> sums) {
    std::vector<Run> runs;
    for (int64_t run = 0; run < plan.tileSize(); run += plan.lanes())
      runs.push_back({plan.termsAt(tile, run, plan.lanes())});
    std::vector<std::unique_ptr<TermEmitter>> acrossRuns;
    for (const IndexExpr &row : at)
      acrossRuns.emplace_back(
          new auto(product.emitterAt({batch, row, 0}, firstOfEach(runs).front(), runs.size())));

    for (auto [position, run] : llvm::enumerate(runs)) {
      for (int64_t row = 0; row < rows; ++row) {
        TermEmitter emitter = product.emitterAt({batch, at[row], 0}, run.front(), plan.lanes());
        emitter.terms.shareFloatsWith(acrossRuns[row]->terms, position);
        addRun(emitter.terms, stagedAt(tile, position * plan.lanes(), 0),
               MutableArrayRef(sums).slice(row * columns, columns));
      }
    }
    return sums;
  }

  /// The weights, or else their unscaled values and their scale, if scaling the sums is less work.
  std::pair<Value, Value> decode(DecodeEmitter &terms) {
    auto multiply = weight.getDefiningOp<arith::MulFOp>();
    if (multiply && columns < plan.lanes() / width && !terms.tables().plan(weight))
      for (unsigned side : {0, 1})
        if (terms.analysis.of(multiply->getOperand(side)).uniform)
          return {terms.emit(multiply->getOperand(1 - side)),
                  terms.emit(multiply->getOperand(side))};
    return {terms.emit(weight), Value()};
  }

  void addRun(DecodeEmitter &terms, const IndexExpr &staged, MutableArrayRef<Value> sums) {
    auto [decoded, scale] = decode(terms);
    Value weights = b.broadcast(decoded, plan.lanes());
    for (auto [column, sum] : llvm::enumerate(sums)) {
      Value total = scale ? Value() : sum;
      for (int64_t lane = 0; lane < plan.lanes(); lane += width)
        total = multiplyAdd(b.slice(weights, lane, width),
                            readFloats(staged + (column * plan.lanes() + lane) * 4, width), total);
      sum = scale ? multiplyAdd(total, b.broadcast(scale, width), sum) : total;
    }
  }

  Value readFloats(const IndexExpr &offset, int64_t lanes) {
    Value bits =
        ReadOp::create(b, Builder::withLanes(b.getI32Type(), lanes), shared,
                       kernel.emit(offset.withoutConstant()), offset.getConstant(), lanes * 4);
    return b.bitcast(bits, b.getF32Type());
  }

  /// Fused where the chip can. The addend may be null.
  Value multiplyAdd(Value left, Value right, Value addend) {
    constexpr arith::FastMathFlags kContract = arith::FastMathFlags::contract;
    Value product = arith::MulFOp::create(b, left, right, kContract);
    return addend ? arith::AddFOp::create(b, product, addend, kContract) : product;
  }

  SmallVector<Value> sumTiles(const IndexExpr &batch, ArrayRef<IndexExpr> at) {
    SmallVector<Value> zeros(rows * columns, b.real(Builder::withLanes(b.getF32Type(), width), 0));
    RowPrefetch nextRows(product, plan, {batch, at.front(), 0}, rows);
    return forEach(plan.tiles(), zeros, [&](const IndexExpr &tile, ValueRange sums) {
      nextRows.emitShare(tile);
      return addTile(batch, at, tile, sums);
    });
  }

  void storeSums(const Place &corner, ArrayRef<Value> sums) {
    Reduction reduction(kernel, product.op);
    for (auto [position, sum] : llvm::enumerate(sums))
      WriteOp::create(b, b.asBits(reduction.acrossLanes({sum}).front()), shared,
                      kernel.emit(sumsAt), position * 4, 4);
    forEach(rows * columns, {}, [&](const IndexExpr &output, ValueRange) {
      Indices at = delinearize(output, {rows, columns});
      product.finishOutput({corner.batch, corner.row + at[0], corner.column + at[1]}, plan,
                           [&] { return readFloats(output * 4 + sumsAt, 1); });
      return SmallVector<Value>();
    });
  }

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  Value weight;
  TermPlan plan;
  /// The lanes of a sum.
  int64_t width;
  int64_t rows, columns;
  /// The thread's memory holds the columns, and from here on the finished sums.
  int64_t sumsAt;
  Value shared;
};

} // namespace

bool scheduleCpuProduct(Product &product) {
  std::optional<TermPlan> plan = product.planTerms(kTermsInTile);
  if (plan)
    CpuProduct(product, *plan).run();
  return plan.has_value();
}

} // namespace fly
