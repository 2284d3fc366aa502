#include "Schedule/ThreadGroup.h"

namespace fly {

Value toWords(Builder &b, Value value) {
  return b.regroup(b.resize(b.asBits(value), std::max(32U, elementBits(value.getType()))), 32);
}

Value fromWords(Builder &b, Value words, Type type) {
  return b.bitcast(b.resize(b.regroup(words, totalBits(words.getType())), elementBits(type)), type);
}

ThreadGroup::ThreadGroup(ScheduledKernel &kernel, int64_t size)
    : kernel(kernel), b(kernel.b), size(size),
      thread(kernel.machine.isGpu() ? kernel.toIndex(ThreadIdOp::create(b)) : kernel.emit(0)) {
  member = b.binary<arith::RemUIOp>(thread, size);
  position = b.binary<arith::DivUIOp>(thread, size);
}

void ThreadGroup::reduce(DecodeEmitter &outer, Region &region,
                         function_ref<bool(ReduceOp)> wanted) {
  for (ReduceOp op : region.getOps<ReduceOp>())
    if (!wanted || wanted(op))
      outer.define(op, emitReduction(outer, op));
}

std::optional<SmallVector<Value>> ThreadGroup::fewJobs(const IndexExpr &count) {
  constexpr int64_t kMostJobs = 8;
  int64_t jobs = count.asConstant().value_or(0);
  if (size == 1 || jobs == 0 || jobs % size != 0 || jobs / size > kMostJobs)
    return std::nullopt;
  return llvm::to_vector_of<Value>(llvm::map_range(
      llvm::seq(jobs / size), [&](int64_t turn) { return b.add(member, turn * size); }));
}

Value ThreadGroup::emitReduction(DecodeEmitter &outer, ReduceOp op) {
  Reduction reduction(kernel, op);
  reduction.emitCaptures(outer);
  auto over = [&](const TileSpace &space, Partial initial) -> Partial {
    auto addTile = [&](Value tile, ValueRange carried) {
      Partial partial(carried);
      for (auto &run : space.runsOf(kernel.bindCounter(tile, space.tileCount())))
        partial = reduction.accumulate(partial, outer, run, space.lanes);
      return partial;
    };
    std::optional<SmallVector<Value>> tiles = fewJobs(space.tileCount());
    if (!tiles)
      return kernel.loop(member, kernel.emit(space.tileCount()), size, initial, addTile);
    for (Value tile : *tiles)
      initial = addTile(tile, initial);
    return initial;
  };
  Indices extents = kernel.extentsOf(op);
  Tiling tiling = size > 1 && product(extents).range().high <= 2 * size
                      ? Tiling{singleElements(extents)}
                      : planTiles(kernel, op, &outer.analysis);
  Partial partial =
      reduction.acrossLanes(over(tiling.whole, reduction.identity(tiling.whole.lanes)));
  if (tiling.ragged)
    partial = over(*tiling.ragged, partial);
  Value result = Reduction::resultOf(acrossGroup(reduction, partial));
  return op.getPosition() ? b.resize(result, 64) : result;
}

Value ThreadGroup::shuffle(Value value, int64_t mask) {
  Value words = toWords(b, value);
  SmallVector<Value, 2> received;
  for (unsigned word = 0; word < laneCount(words.getType()); ++word)
    received.push_back(ShuffleXorOp::create(b, b.lane(words, word), mask));
  return fromWords(b, b.fromLanes(received), value.getType());
}

Partial ThreadGroup::acrossGroup(Reduction &reduction, Partial partial) {
  int64_t wave = kernel.machine.waveSize;
  for (int64_t mask = 1; mask < std::min(size, wave); mask *= 2)
    partial = reduction.combine(
        partial, llvm::map_to_vector<2>(partial, [&](Value v) { return shuffle(v, mask); }));
  if (size <= std::max<int64_t>(wave, 1))
    return partial;

  constexpr int64_t kSlotBytes = kSharedBytes / 2;
  SmallVector<int64_t, 2> starts;
  Value slot = b.mul(thread, kSlotBytes);
  for (Value value : partial) {
    starts.push_back(kernel.reserveShared(kernel.threads * kSlotBytes));
    WriteOp::create(b, toWords(b, value), kernel.shared, slot, starts.back(), kSlotBytes);
  }
  BarrierOp::create(b);
  Value leader = b.mul(b.sub(thread, member), kSlotBytes);
  for (int64_t other = 0; other < size; other += wave) {
    Partial received;
    for (auto [value, start] : llvm::zip_equal(partial, starts)) {
      Value words = ReadOp::create(b, toWords(b, value).getType(), kernel.shared, leader,
                                   start + other * kSlotBytes, kSlotBytes);
      received.push_back(fromWords(b, words, value.getType()));
    }
    partial = other == 0 ? received : reduction.combine(partial, received);
  }
  return partial;
}

} // namespace fly
