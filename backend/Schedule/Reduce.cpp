#include "Schedule/Reduction.h"
#include "Schedule/Schedule.h"

namespace fly {
namespace {

/// The elements that a GPU thread should reduce by itself, before a second thread pays.
constexpr int64_t kElementsForThread = 16;

class ReduceSchedule {
public:
  explicit ReduceSchedule(ScheduledKernel &kernel)
      : kernel(kernel), b(kernel.b), outputs(singleElements(kernel.extentsOf(kernel.map))) {
    for (ReduceOp reduce : kernel.map.getOps<ReduceOp>()) {
      IndexExpr count = product(kernel.extentsOf(reduce));
      terms = std::max(terms, count.asConstant().value_or(1 << 10));
    }
  }

  void runOnCpu() {
    auto range = WorkRangeOp::create(b);
    Value begin = kernel.toIndex(range.getBegin());
    member = kernel.emit(0);
    kernel.loop(begin, kernel.toIndex(range.getEnd()), 1, {}, [&](Value output, ValueRange) {
      emitOutput(output, b.integer(b.getI1Type(), 1));
      return SmallVector<Value>();
    });
    kernel.finish(outputs.tileCount(), terms);
  }

  void runOnGpu() {
    int64_t threads = kernel.machine.blockThreads;
    groupSize =
        std::clamp<int64_t>(llvm::bit_floor<uint64_t>(terms / kElementsForThread), 1, threads);
    int64_t groups = threads / groupSize;
    thread = kernel.toIndex(ThreadIdOp::create(b));
    member = b.binary<arith::RemUIOp>(thread, groupSize);
    Value output = b.add(b.mul(kernel.toIndex(BlockIdOp::create(b)), groups),
                         b.binary<arith::DivUIOp>(thread, groupSize));
    // A group past the last output repeats it, so that it takes part in shuffles and barriers.
    Value stores = b.bitAnd(kernel.isBelow(output, outputs.tileCount()),
                            b.compare(Builder::Predicate::eq, member, 0));
    emitOutput(b.binary<arith::MinUIOp>(output, kernel.emit(outputs.tileCount() - 1)), stores);
    kernel.finish(outputs.tileCount().ceilDiv(groups), terms * groups);
  }

private:
  void emitOutput(Value output, Value stores) {
    Run at = outputs.runsOf(kernel.bindCounter(output, outputs.tileCount())).front();
    DecodeEmitter emitter(kernel, 1, kernel.map.getRegion(), at);
    for (ReduceOp reduce : kernel.map.getOps<ReduceOp>())
      emitter.define(reduce, emitReduction(emitter, reduce));
    kernel.ifThen(stores, [&] {
      for (StoreOp store : kernel.map.getOps<StoreOp>())
        emitter.emitStore(store);
    });
  }

  Value emitReduction(DecodeEmitter &outer, ReduceOp op) {
    Reduction reduction(kernel, op);
    reduction.emitCaptures(outer);
    auto over = [&](const TileSpace &space, const Partial &initial) -> Partial {
      return kernel.loop(member, kernel.emit(space.tileCount()), groupSize, initial,
                         [&](Value tile, ValueRange carried) {
                           Partial partial(carried);
                           for (auto &run :
                                space.runsOf(kernel.bindCounter(tile, space.tileCount())))
                             partial = reduction.accumulate(partial, outer, run, space.lanes);
                           return partial;
                         });
    };
    Tiling tiling = planTiles(kernel, op, &outer.analysis);
    Partial partial =
        reduction.acrossLanes(over(tiling.whole, reduction.identity(tiling.whole.lanes)));
    if (tiling.ragged)
      partial = over(*tiling.ragged, partial);
    Value result = Reduction::resultOf(acrossGroup(reduction, partial));
    return op.getPosition() ? b.resize(result, 64) : result;
  }

  Value toWords(Value value) {
    return b.regroup(b.resize(b.asBits(value), std::max(32U, elementBits(value.getType()))), 32);
  }

  Value fromWords(Value words, Type type) {
    return b.bitcast(b.resize(b.regroup(words, totalBits(words.getType())), elementBits(type)),
                     type);
  }

  Value shuffle(Value value, int64_t mask) {
    Value words = toWords(value);
    SmallVector<Value, 2> received;
    for (unsigned word = 0; word < laneCount(words.getType()); ++word)
      received.push_back(ShuffleXorOp::create(b, b.lane(words, word), mask));
    return fromWords(b.fromLanes(received), value.getType());
  }

  /// Gives every thread the group's result, as a later reduction may use it. The order is fixed.
  Partial acrossGroup(Reduction &reduction, Partial partial) {
    int64_t wave = kernel.machine.waveSize;
    for (int64_t mask = 1; mask < std::min(groupSize, wave); mask *= 2)
      partial = reduction.combine(
          partial, llvm::map_to_vector<2>(partial, [&](Value v) { return shuffle(v, mask); }));
    if (groupSize <= std::max<int64_t>(wave, 1))
      return partial;

    constexpr int64_t kSlotBytes = 8;
    SmallVector<Value, 2> slots;
    for (Value value : partial) {
      slots.push_back(SharedOp::create(b, PointerType::get(b.getContext(), b.getI64Type(), true),
                                       kernel.machine.blockThreads * kSlotBytes));
      WriteOp::create(b, toWords(value), slots.back(), thread, 0, kSlotBytes);
    }
    BarrierOp::create(b);
    Value leader = b.sub(thread, member);
    for (int64_t other = 0; other < groupSize; other += wave) {
      Partial received;
      for (auto [value, slot] : llvm::zip_equal(partial, slots)) {
        Value words = ReadOp::create(b, toWords(value).getType(), slot, leader, other * kSlotBytes,
                                     kSlotBytes);
        received.push_back(fromWords(words, value.getType()));
      }
      partial = other == 0 ? received : reduction.combine(partial, received);
    }
    return partial;
  }

  ScheduledKernel &kernel;
  Builder &b;
  TileSpace outputs;
  int64_t terms = 1;
  /// The threads that share an output, and this thread's place in the block and among them.
  int64_t groupSize = 1;
  Value thread, member;
};

} // namespace

void scheduleReduce(ScheduledKernel &kernel) {
  ReduceSchedule schedule(kernel);
  if (kernel.machine.isGpu())
    schedule.runOnGpu();
  else
    schedule.runOnCpu();
}

} // namespace fly
