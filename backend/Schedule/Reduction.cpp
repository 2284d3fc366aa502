#include "Schedule/Reduction.h"

#include "Schedule/Accesses.h"

#include "mlir/Transforms/RegionUtils.h"

namespace fly {
namespace {

constexpr int64_t kMaxUnrolledOps = 512;

} // namespace

Partial Reduction::identity(unsigned lanes) {
  Builder &b = kernel.b;
  Type type = Builder::withLanes(op.getYielded().getType(), lanes);
  unsigned bits = elementBits(type);
  auto start = [&] {
    switch (op.getKind()) {
    case ReduceKind::MinSigned:
      return b.constant(type, APInt::getSignedMaxValue(bits));
    case ReduceKind::MaxSigned:
      return b.constant(type, APInt::getSignedMinValue(bits));
    case ReduceKind::MinUnsigned:
      return b.constant(type, APInt::getAllOnes(bits));
    case ReduceKind::MinFloat:
      return b.real(type, INFINITY);
    case ReduceKind::MaxFloat:
      return b.real(type, -INFINITY);
    default:
      return b.constant(type, APInt::getZero(bits));
    }
  };
  Partial partial = {start()};
  if (op.getPosition())
    partial.push_back(b.integer(Builder::withLanes(kernel.indices.getType(), lanes), -1));
  return partial;
}

Value Reduction::beats(Value challenger, Value holder) {
  Builder &b = kernel.b;
  using Predicate = Builder::Predicate;
  switch (op.getKind()) {
  case ReduceKind::MinSigned:
    return b.compare(Predicate::slt, challenger, holder);
  case ReduceKind::MaxSigned:
    return b.compare(Predicate::sgt, challenger, holder);
  case ReduceKind::MinUnsigned:
    return b.compare(Predicate::ult, challenger, holder);
  case ReduceKind::MaxUnsigned:
    return b.compare(Predicate::ugt, challenger, holder);
  default:
    // Unordered, so a NaN beats everything but an earlier NaN.
    Value better = b.compare(op.getKind() == ReduceKind::MinFloat ? arith::CmpFPredicate::ULT
                                                                  : arith::CmpFPredicate::UGT,
                             challenger, holder);
    return b.bitAnd(better, b.compare(arith::CmpFPredicate::ORD, holder, holder));
  }
}

Partial Reduction::combine(const Partial &first, const Partial &second) {
  Builder &b = kernel.b;
  if (op.getKind() == ReduceKind::Sum)
    return {isa<FloatType>(op.getType()) ? b.binary<arith::AddFOp>(first[0], second[0])
                                         : b.add(first[0], second[0])};
  // One instruction on most GPUs, where eager too takes -0 to be the smaller zero.
  if (kernel.machine.isGpu() && !op.getPosition() && op.getType().isF32())
    return {op.getKind() == ReduceKind::MaxFloat
                ? b.binary<arith::MaximumFOp>(first[0], second[0])
                : b.binary<arith::MinimumFOp>(first[0], second[0])};
  Value takeSecond = beats(second[0], first[0]);
  if (!op.getPosition())
    return {b.select(takeSecond, second[0], first[0])};
  Value earlier = b.compare(Builder::Predicate::ult, second[1], first[1]);
  takeSecond = b.bitOr(takeSecond, b.bitAnd(earlier, b.bitXor(beats(first[0], second[0]), 1)));
  Value value = b.select(takeSecond, second[0], first[0]);
  return {value, b.select(takeSecond, second[1], first[1])};
}

Partial Reduction::accumulate(const Partial &partial, DecodeEmitter &outer, const Run &run,
                              unsigned lanes) {
  DecodeEmitter body(kernel, lanes, op.getRegion(), run, &outer);
  Partial next = {body.emit(op.getYielded())};
  if (op.getPosition()) {
    Indices extents = kernel.extentsOf(op);
    SmallVector<Value> positions;
    for (unsigned lane = 0; lane < lanes; ++lane)
      positions.push_back(body.emit(linearize(
          llvm::map_to_vector(run, [&](const LaneIndex &index) { return index[lane]; }), extents)));
    next.push_back(llvm::all_equal(positions) ? positions.front() : kernel.b.fromLanes(positions));
  }
  return combine(partial, next);
}

Partial Reduction::acrossLanes(Partial partial) {
  auto lanesOf = [&](unsigned first, unsigned count) {
    return llvm::map_to_vector<2>(partial,
                                  [&](Value v) { return kernel.b.slice(v, first, count); });
  };
  unsigned lanes = laneCount(partial.front().getType());
  for (; lanes % 2 == 0; lanes /= 2) {
    Partial front = lanesOf(0, lanes / 2);
    partial = combine(front, lanesOf(lanes / 2, lanes / 2));
  }
  Partial result = lanesOf(0, 1);
  for (unsigned lane = 1; lane < lanes; ++lane)
    result = combine(result, lanesOf(lane, 1));
  return result;
}

void Reduction::emitCaptures(DecodeEmitter &outer) {
  visitUsedValuesDefinedAbove(op->getRegions(), [&](OpOperand *use) {
    Value value = use->get();
    if (isa<BufferType, VectorType>(value.getType()))
      return;
    outer.emit(value);
    if (const std::optional<LaneIndex> &index = outer.analysis.of(value).index)
      outer.emit(index->base);
  });
}

Value emitSerialReduction(DecodeEmitter &outer, ReduceOp op) {
  ScheduledKernel &kernel = outer.kernel;
  Reduction reduction(kernel, op);
  reduction.emitCaptures(outer);
  Indices extents = kernel.extentsOf(op);
  IndexExpr count = product(extents);
  unsigned lanes = outer.analysis.lanes;
  auto step = [&](const Partial &partial, const IndexExpr &position) {
    return reduction.accumulate(partial, outer, inEveryLane(delinearize(position, extents)), lanes);
  };

  Partial partial = reduction.identity(outer.analysis.of(op).uniform ? 1 : lanes);
  if (count.range().high <= kMaxUnrolledOps / std::ssize(op.getBody()->getOperations()) &&
      count.asConstant()) {
    for (int64_t position = 0; position < count.getConstant(); ++position)
      partial = step(partial, position);
  } else {
    Value begin = kernel.emit(0);
    partial = kernel.loop(begin, kernel.emit(count), 1, partial, [&](Value i, ValueRange carried) {
      return step(Partial(carried), kernel.bindCounter(i, count));
    });
  }
  Value result = Reduction::resultOf(partial);
  return op.getPosition() ? kernel.b.resize(result, 64) : result;
}

} // namespace fly
