// A group of threads takes an output. Where the reductions are the same along a row of outputs, as
// a norm's are, it takes the row.
#include "Analysis/Dependence.h"
#include "Schedule/Schedule.h"
#include "Schedule/ThreadGroup.h"

#include <deque>

namespace fly {
namespace {

/// The elements that a GPU thread should reduce by itself, before a second thread pays.
constexpr int64_t kElementsForThread = 16, kLeastElementsForThread = 4;
constexpr int64_t kLanesInRow = 8, kThreadsToFill = 512;

class ReduceSchedule {
public:
  explicit ReduceSchedule(ScheduledKernel &kernel)
      : kernel(kernel), b(kernel.b), rowDimension(rowDimensionOf(kernel.map)) {
    Indices extents = kernel.extentsOf(kernel.map);
    if (rowDimension)
      rowLength = std::exchange(extents[*rowDimension], 1);
    outputs = singleElements(extents);
    for (ReduceOp reduce : kernel.map.getOps<ReduceOp>()) {
      IndexExpr count = product(kernel.extentsOf(reduce));
      terms = std::max(terms, count.asConstant().value_or(1 << 10));
    }
  }

  void runOnCpu() {
    auto range = WorkRangeOp::create(b);
    Value begin = kernel.toIndex(range.getBegin());
    ThreadGroup group(kernel, 1);
    kernel.loop(begin, kernel.toIndex(range.getEnd()), 1, {}, [&](Value output, ValueRange) {
      emitOutput(group, output, b.integer(b.getI1Type(), 1));
      return SmallVector<Value>();
    });
    kernel.finish(outputs.tileCount(), terms);
  }

  void runOnGpu() {
    int64_t wanted = terms / kElementsForThread;
    // Each output of such a row takes several terms, as a packed word does.
    if (int64_t words = rowLength.asConstant().value_or(terms); words < terms)
      wanted = std::max(wanted, std::min(words, terms / kLeastElementsForThread));
    // Few outputs leave the chip idle, and then wait for each thread's chain of terms.
    int64_t lanes = int64_t(kernel.machine.processors) * kThreadsToFill;
    int64_t spare = lanes / std::max<int64_t>(outputs.tileCount().range().high, 1);
    wanted = std::max(wanted, std::min<int64_t>({spare, terms, kernel.machine.waveSize}));
    groupSize = std::clamp<int64_t>(llvm::bit_floor<uint64_t>(wanted), 1, kernel.threads);
    int64_t groups = kernel.threads / groupSize;
    ThreadGroup group(kernel, groupSize);
    Value output = b.add(b.mul(kernel.toIndex(BlockIdOp::create(b)), groups), group.position);
    // A group past the last output repeats it, so that it takes part in shuffles and barriers.
    Value exists = kernel.isBelow(output, outputs.tileCount());
    emitOutput(group, b.binary<arith::MinUIOp>(output, kernel.emit(outputs.tileCount() - 1)),
               exists);
    kernel.finish(outputs.tileCount().ceilDiv(groups), terms * groups);
  }

private:
  void emitOutput(ThreadGroup &group, Value output, Value exists) {
    Run at = outputs.runsOf(kernel.bindCounter(output, outputs.tileCount())).front();
    DecodeEmitter emitter(kernel, 1, kernel.map.getRegion(), at);
    group.reduce(emitter, kernel.map.getRegion());
    if (rowDimension)
      kernel.ifThen(exists, [&] { emitRow(group, emitter, at); });
    else
      kernel.ifThen(b.bitAnd(exists, b.compare(Builder::Predicate::eq, group.member, 0)),
                    [&] { emitStores(emitter); });
  }

  void emitRow(ThreadGroup &group, DecodeEmitter &reduced, Run at) {
    Block &body = *kernel.map.getBody();
    SmallVector<Value> statistics = statisticsOf(body, body.getArgument(*rowDimension));
    for (Value statistic : statistics)
      reduced.emit(statistic);
    int64_t lanes = std::gcd(rowLength.knownDivisor(), kLanesInRow);
    while (lanes > 1 && lanes * groupSize > rowLength.range().high && kernel.machine.isGpu())
      lanes /= 2;
    IndexExpr runs = rowLength.floorDiv(lanes);
    auto emitRuns = [&](ValueRange some) {
      std::deque<DecodeEmitter> emitters;
      for (Value run : some) {
        at[*rowDimension] = {kernel.bindCounter(run, runs) * lanes,
                             PerLane<int64_t>(llvm::to_vector<1>(llvm::seq(lanes)))};
        DecodeEmitter &emitter = emitters.emplace_back(kernel, lanes, kernel.map.getRegion(), at);
        for (Value statistic : statistics)
          emitter.define(statistic, reduced.emit(statistic));
        // No read may move ahead of a write that could be to the same place.
        for (StoreOp store : kernel.map.getOps<StoreOp>())
          emitter.emit(store.getValue());
      }
      for (DecodeEmitter &emitter : emitters)
        emitStores(emitter);
      return SmallVector<Value>();
    };
    if (std::optional<SmallVector<Value>> few = group.fewJobs(runs))
      emitRuns(*few);
    else
      kernel.loop(group.member, kernel.emit(runs), groupSize, {},
                  [&](Value run, ValueRange) { return emitRuns(run); });
  }

  void emitStores(DecodeEmitter &emitter) {
    for (StoreOp store : kernel.map.getOps<StoreOp>())
      emitter.emitStore(store);
  }

  ScheduledKernel &kernel;
  Builder &b;
  std::optional<unsigned> rowDimension;
  IndexExpr rowLength = 1;
  TileSpace outputs;
  int64_t terms = 1, groupSize = 1;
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
