#include "Schedule/Contract/CpuLoops.h"

namespace fly {
namespace {

/// The most sums of parts that are added in a row.
constexpr int64_t kMaxParts = 32;

/// Of up to `count` steps from `first` on.
SmallVector<Value> sumPart(ScheduledKernel &kernel, Value first, int64_t count, int64_t steps,
                           int64_t longest, ValueRange zeros, AddStep addStep) {
  Builder &b = kernel.b;
  int64_t part = 1;
  for (int64_t most = longest; most < count; most *= kMaxParts)
    part = most;
  Value end = b.binary<arith::MinSIOp>(b.add(first, count), steps);
  return kernel.loop(first, end, part, zeros, [&](Value step, ValueRange carried) {
    if (part == 1)
      return addStep(kernel.bindCounter(step, steps), carried);
    SmallVector<Value> sums = sumPart(kernel, step, part, steps, longest, zeros, addStep);
    for (auto [sum, total] : llvm::zip_equal(sums, carried))
      sum = b.plus(total, sum);
    return sums;
  });
}

} // namespace

SmallVector<Value> sumSteps(ScheduledKernel &kernel, int64_t count, int64_t longest,
                            ValueRange zeros, AddStep addStep) {
  return sumPart(kernel, kernel.emit(0), count, count, std::max<int64_t>(longest, 2), zeros,
                 addStep);
}

Value readOwn(ScheduledKernel &kernel, Type element, int64_t lanes, const IndexExpr &offset) {
  Builder &b = kernel.b;
  unsigned bits = elementBits(element);
  Value read =
      ReadOp::create(b, Builder::withLanes(b.getIntegerType(bits), lanes), kernel.shared,
                     kernel.emit(offset.withoutConstant()), offset.getConstant(),
                     std::gcd<int64_t>(offset.knownDivisor(), kernel.machine.widestAccess));
  return b.bitcast(read, element);
}

void writeOwn(ScheduledKernel &kernel, Value lanes, const IndexExpr &offset) {
  WriteOp::create(kernel.b, kernel.b.asBits(lanes), kernel.shared,
                  kernel.emit(offset.withoutConstant()), offset.getConstant(),
                  std::gcd<int64_t>(offset.knownDivisor(), kernel.machine.widestAccess));
}

void finishWithItems(Product &product, int64_t rows, int64_t columns, int64_t itemSize,
                     function_ref<void(const Place &)> stage,
                     function_ref<void(const Place &, const IndexExpr &)> multiply) {
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  Indices grid = {product.groups ? 1 : product.batches, product.columns.ceilDiv(columns),
                  product.rows.ceilDiv(rows)};
  IndexExpr items = fly::product(grid);
  auto range = WorkRangeOp::create(b);
  // The threads share out only the panels that are in use.
  auto inUse = [&](Value item) {
    if (!product.groups)
      return kernel.toIndex(item);
    Value scaled = b.mul(item, b.resize(product.groups->panelsInUse(), 64));
    return kernel.toIndex(
        b.binary<arith::DivUIOp>(scaled, b.resize(kernel.emit(product.groups->panels), 64)));
  };
  Value begin = inUse(range.getBegin()), end = inUse(range.getEnd());
  kernel.loop(begin, end, 1, {}, [&](Value item, ValueRange) {
    Indices at = delinearize(kernel.bindCounter(item, items), grid);
    for (auto [index, extent] : llvm::zip_equal(at, grid))
      index = kernel.bindCounter(kernel.emit(index), extent);
    Place corner = {at[0], at[2] * rows, at[1] * columns};
    if (product.groups)
      corner.batch = product.groups->leaderOf(corner.column.floorDiv(product.groups->panel));
    kernel.ifThen(b.bitOr(b.compare(Builder::Predicate::eq, item, begin),
                          b.compare(Builder::Predicate::eq, kernel.emit(at[2]), 0)),
                  [&] { stage(corner); });
    multiply(corner, at[2]);
    return SmallVector<Value>();
  });
  kernel.finish(items, itemSize);
}

void forEachBelow(ScheduledKernel &kernel, const IndexExpr &count,
                  function_ref<void(const IndexExpr &)> body) {
  Value begin = kernel.emit(0), end = kernel.emit(count);
  kernel.loop(begin, end, 1, {}, [&](Value position, ValueRange) {
    body(kernel.bindCounter(position, count));
    return SmallVector<Value>();
  });
}

Value multiplyAdd(Builder &b, Value left, Value right, Value addend) {
  if (!addend)
    return arith::MulFOp::create(b, left, right);
  // As two ops, LLVM may move them to different blocks, and then fuses some columns and not others.
  return math::FmaOp::create(b, left, right, addend, arith::FastMathFlags::contract);
}

} // namespace fly
