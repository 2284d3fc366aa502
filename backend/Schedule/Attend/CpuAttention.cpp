// A work item is one part of a group. It takes the keys a batch at a time: their scores, then their
// weights, then the values. Each key and value is decoded once for all the queries.
#include "Schedule/Accesses.h"
#include "Schedule/Attend/Attention.h"
#include "Schedule/Contract/CpuLoops.h"
#include "Schedule/Contract/CpuWeights.h"
#include "Schedule/Contract/Epilogue.h"
#include "Support/Error.h"

#include <numbers>

namespace fly {
namespace {

constexpr int64_t kRun = 32, kKeysInBatch = 64, kMostQueries = 16, kRealBytes = 4;

using Values = SmallVector<Value>;

/// Keys or values as `f32`, and the order in which a run of them is cheapest to decode.
struct Operand {
  Region &region;
  Value wide;
  SmallVector<int64_t> order = {0};
};

class CpuAttention {
public:
  CpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape)
      : kernel(kernel), b(kernel.b), op(op), shape(shape), width(kernel.machine.vectorFloats),
        groups(kernel.sizeOf(op.getGroups())), keys(kernel.sizeOf(op.getN())),
        key(operandOf(op.getKey())), value(operandOf(op.getValue())),
        query(widened(op.getQuery())) {}

  void emit() {
    kernel.reserveShared(topAt(shape.queries).getConstant() * kRealBytes);
    Indices grid = {groups, shape.parts};
    auto range = WorkRangeOp::create(b);
    Value begin = kernel.toIndex(range.getBegin());
    kernel.loop(begin, kernel.toIndex(range.getEnd()), 1, {}, [&](Value item, ValueRange) {
      Indices at = delinearize(kernel.bindCounter(item, product(grid)), grid);
      group = at[0];
      start();
      IndexExpr batches = keys.ceilDiv(kKeysInBatch);
      Value first = kernel.emit(at[1]);
      kernel.loop(first, kernel.emit(batches), shape.parts, {}, [&](Value batch, ValueRange) {
        emitBatch(kernel.bindCounter(batch, batches) * kKeysInBatch);
        return Values();
      });
      finish(at[1]);
      return Values();
    });
    kernel.finish(product(grid), kKeysInBatch * shape.queries * (shape.depth + shape.columns));
  }

private:
  static Value widened(Region &region) {
    Builder inside(region.front().getTerminator());
    Value yielded = yieldedBy(region);
    return yielded.getType().isF32() ? yielded
                                     : arith::ExtFOp::create(inside, inside.getF32Type(), yielded);
  }

  Operand operandOf(Region &region) {
    auto any = [&](const IndexExpr &extent) {
      return IndexExpr::counter(kernel.context.newVariable(), extent);
    };
    Operand operand = {region, widened(region)};
    IndexExpr run = any(kernel.sizeOf(extentsOf(region).back()).floorDiv(kRun));
    group = any(groups);
    DecodeEmitter probe = runOf(region, any(keys), run, operand.order);
    operand.order = cheapestOrder(probe, operand.wide);
    return operand;
  }

  static int64_t offsetOf(int64_t lane, ArrayRef<int64_t> order) {
    int64_t period = std::ssize(order);
    return lane - lane % period + order[lane % period];
  }

  DecodeEmitter runOf(Region &region, const IndexExpr &row, const IndexExpr &run,
                      ArrayRef<int64_t> order) {
    auto lanes = llvm::map_to_vector(
        llvm::seq(kRun), [&](int64_t lane) { return run * kRun + offsetOf(lane, order); });
    return {
        kernel, kRun, region, {*LaneIndex::of(group), *LaneIndex::of(row), *LaneIndex::of(lanes)}};
  }

  Value decode(const Operand &operand, const IndexExpr &row, const IndexExpr &run) {
    return b.broadcast(runOf(operand.region, row, run, operand.order).emit(operand.wide), kRun);
  }

  // The thread's memory, in floats. Terms and columns are in their runs' order.
  IndexExpr termAt(const IndexExpr &row, const IndexExpr &term) const {
    return row * shape.depth + term;
  }
  IndexExpr sumAt(const IndexExpr &row, const IndexExpr &column) const {
    return termAt(shape.queries, row * shape.columns + column);
  }
  IndexExpr scoreAt(const IndexExpr &row, const IndexExpr &inBatch) const {
    return sumAt(shape.queries, row * kKeysInBatch + inBatch);
  }
  IndexExpr totalAt(const IndexExpr &row) const { return scoreAt(shape.queries, row); }
  IndexExpr topAt(const IndexExpr &row) const { return totalAt(row + shape.queries); }

  Value read(const IndexExpr &place, int64_t lanes = 1) {
    Value bits = ReadOp::create(b, Builder::withLanes(b.getI32Type(), lanes), kernel.shared,
                                kernel.emit(place.withoutConstant() * kRealBytes),
                                place.getConstant() * kRealBytes, kRealBytes);
    return b.bitcast(bits, b.getF32Type());
  }

  void write(Value reals, const IndexExpr &place) {
    WriteOp::create(b, b.asBits(reals), kernel.shared,
                    kernel.emit(place.withoutConstant() * kRealBytes),
                    place.getConstant() * kRealBytes, kRealBytes);
  }

  Value real(double number, int64_t lanes = 1) {
    return b.real(Builder::withLanes(b.getF32Type(), lanes), number);
  }

  void start() {
    forEachBelow(kernel, shape.queries, [&](const IndexExpr &row) {
      forEachBelow(kernel, shape.depth / kRun, [&](const IndexExpr &run) {
        write(decode({op.getQuery(), query, key.order}, row, run), termAt(row, run * kRun));
      });
      write(real(0, shape.columns), sumAt(row, 0));
      write(real(0), totalAt(row));
      write(real(std::numeric_limits<float>::lowest()), topAt(row));
    });
  }

  void score(const IndexExpr &ofKey, const IndexExpr &inBatch) {
    Values sums(shape.queries);
    for (int64_t run = 0; run < shape.depth / kRun; ++run) {
      Value terms = decode(key, ofKey, run);
      for (auto [row, sum] : llvm::enumerate(sums))
        for (int64_t lane = 0; lane < kRun; lane += width)
          sum = multiplyAdd(b, b.slice(terms, lane, width),
                            read(termAt(int64_t(row), run * kRun + lane), width), sum);
    }
    Region &region = op.getScore();
    for (auto [row, sum] : llvm::enumerate(sums)) {
      DecodeEmitter emitter(kernel, 1, region, inEveryLane({group, int64_t(row), ofKey}));
      emitter.define(region.getArguments().back(), addLanes(b, sum));
      write(emitter.emit(yieldedBy(region)), scoreAt(int64_t(row), inBatch));
    }
  }

  /// e to a power of at most 0, to about 2^-22; 0 where that is below the normal floats. LLVM would
  /// call the C library for each lane.
  Value exponential(Value power) {
    constexpr double kLeast = -126, kRounder = 0x1.8p23;
    constexpr int kDegree = 6, kFractionBits = 23;
    int64_t lanes = laneCount(power.getType());
    Value binary = b.binary<arith::MulFOp>(power, real(std::numbers::log2e));
    Value shifted = b.binary<arith::AddFOp>(binary, real(kRounder));
    Value rest = b.binary<arith::SubFOp>(binary, b.binary<arith::SubFOp>(shifted, real(kRounder)));
    Value series = real(1, lanes);
    for (int degree = kDegree; degree > 0; --degree)
      series = multiplyAdd(b, b.binary<arith::MulFOp>(rest, real(std::numbers::ln2 / degree)),
                           series, real(1, lanes));
    Value scale = b.bitcast(b.add(b.shiftLeft(b.asBits(shifted), kFractionBits), b.asBits(real(1))),
                            b.getF32Type());
    return b.select(b.compare(arith::CmpFPredicate::OLT, binary, real(kLeast, lanes)),
                    real(0, lanes), b.binary<arith::MulFOp>(series, scale));
  }

  /// Turns a query's scores into weights, and scales what it has added up so far to the new top.
  void weigh(const IndexExpr &row) {
    Value scores = read(scoreAt(row, 0), kKeysInBatch), old = read(topAt(row)), top = scores;
    for (int64_t half = kKeysInBatch / 2; half > 0; half /= 2) {
      Value front = b.slice(top, 0, half);
      top = b.binary<arith::MaxNumFOp>(front, b.slice(top, half, half));
    }
    top = b.binary<arith::MaxNumFOp>(top, old);
    Value weights = exponential(b.binary<arith::SubFOp>(scores, top));
    Value factor = exponential(b.binary<arith::SubFOp>(old, top));
    write(weights, scoreAt(row, 0));
    write(top, topAt(row));
    write(multiplyAdd(b, read(totalAt(row)), factor, addLanes(b, weights)), totalAt(row));
    forEachBelow(kernel, shape.columns / kRun, [&](const IndexExpr &run) {
      write(b.binary<arith::MulFOp>(read(sumAt(row, run * kRun), kRun), factor),
            sumAt(row, run * kRun));
    });
  }

  void emitBatch(const IndexExpr &first) {
    Value zero = kernel.emit(0),
          count = b.binary<arith::MinUIOp>(kernel.emit(keys - first), kKeysInBatch);
    auto forEachKey = [&](ValueRange initial, auto body) {
      return kernel.loop(zero, count, 1, initial, [&](Value counter, ValueRange carried) {
        IndexExpr inBatch = kernel.bindCounter(counter, kKeysInBatch);
        return body(kernel.bindCounter(kernel.emit(first + inBatch), keys), inBatch,
                    Values(carried));
      });
    };
    forEachBelow(kernel, shape.queries, [&](const IndexExpr &row) {
      write(real(-INFINITY, kKeysInBatch), scoreAt(row, 0));
    });
    forEachKey({}, [&](const IndexExpr &ofKey, const IndexExpr &inBatch, Values none) {
      score(ofKey, inBatch);
      return none;
    });
    forEachBelow(kernel, shape.queries, [&](const IndexExpr &row) { weigh(row); });
    for (int64_t run = 0; run < shape.columns / kRun; ++run) {
      Values added = forEachKey(Values(shape.queries, real(0, kRun)), [&](const IndexExpr &ofKey,
                                                                          const IndexExpr &inBatch,
                                                                          Values sums) {
        Value columns = decode(value, ofKey, run);
        for (auto [row, sum] : llvm::enumerate(sums))
          sum =
              multiplyAdd(b, columns, b.broadcast(read(scoreAt(int64_t(row), inBatch)), kRun), sum);
        return sums;
      });
      for (auto [row, sum] : llvm::enumerate(added)) {
        IndexExpr place = sumAt(int64_t(row), run * kRun);
        write(b.binary<arith::AddFOp>(read(place, kRun), sum), place);
      }
    }
  }

  void finish(const IndexExpr &part) {
    SmallVector<int64_t> laneOf(kRun);
    for (int64_t lane = 0; lane < kRun; ++lane)
      laneOf[offsetOf(lane, value.order)] = lane;
    forEachBelow(kernel, shape.queries, [&](const IndexExpr &row) {
      forEachBelow(kernel, shape.columns / kRun, [&](const IndexExpr &run) {
        write(b.pick(read(sumAt(row, run * kRun), kRun), laneOf), sumAt(row, run * kRun));
      });
      Value total = read(totalAt(row)), top = read(topAt(row));
      forEachBelow(kernel, shape.columns, [&](const IndexExpr &column) {
        finishAttention(kernel, op, {group, row, column, part}, read(sumAt(row, column)), total,
                        top);
      });
    });
  }

  ScheduledKernel &kernel;
  Builder &b;
  AttendOp op;
  const AttentionShape &shape;
  const int64_t width;
  const IndexExpr groups, keys;
  IndexExpr group;
  const Operand key, value;
  const Value query;
};

} // namespace

bool suitsCpu(const AttentionShape &shape) {
  return shape.queries <= kMostQueries && shape.depth % kRun == 0 && shape.columns % kRun == 0;
}

void scheduleCpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape) {
  if (!suitsCpu(shape))
    fail("a CPU's fly.attend needs up to {0} queries, and a k and a d that {1} divides",
         kMostQueries, kRun);
  CpuAttention(kernel, op, shape).emit();
}

} // namespace fly
