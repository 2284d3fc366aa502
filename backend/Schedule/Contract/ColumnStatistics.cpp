#include "Schedule/Contract/ColumnStatistics.h"

#include "Analysis/Dependence.h"
#include "Schedule/Accesses.h"
#include "Schedule/Contract/Product.h"
#include "Schedule/ThreadGroup.h"

namespace fly {
namespace {

constexpr int64_t kSlotBytes = 8;

/// The largest group of which a block has one for each column.
int64_t groupSizeFor(const ScheduledKernel &kernel, int64_t columns) {
  int64_t wave = kernel.machine.waveSize, size = std::max<int64_t>(kernel.threads / columns, 1);
  while (size > 1 && (kernel.threads % size != 0 || (size % wave != 0 && wave % size != 0)))
    --size;
  return size;
}

} // namespace

ColumnStatistics::ColumnStatistics(ContractOp op) {
  Block &lhs = op.getLhs().front();
  values = statisticsOf(lhs, lhs.getArguments().back());
  DenseSet<Value> changing = dependentsOf(lhs, lhs.getArguments().back());
  llvm::copy_if(lhs.getOps<ReduceOp>(), std::back_inserter(reductions),
                [&](ReduceOp each) { return !changing.contains(each); });
}

int64_t ColumnStatistics::bytesForThread() const {
  // A block has at most two columns for each thread.
  return std::ssize(reductions) * ThreadGroup::kSharedBytes + std::ssize(values) * 2 * kSlotBytes;
}

void ColumnStatistics::emit(Product &product, const Place &corner, int64_t count) {
  if (values.empty())
    return;
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  columns = count;
  start = kernel.reserveShared(std::ssize(values) * columns * kSlotBytes);
  int64_t size = groupSizeFor(kernel, columns);
  ThreadGroup group(kernel, size);

  // A group past the last column repeats it, so that it takes part in shuffles and barriers.
  auto emitColumn = [&](Value position) {
    IndexExpr slot = kernel.bindCounter(b.binary<arith::MinUIOp>(position, columns - 1), columns);
    Place place = {corner.batch, 0, kernel.clampBelow(corner.column + slot, product.columns)};
    DecodeEmitter prologue(kernel, 1, product.op.getLhs(),
                           inEveryLane({place.batch, place.column, 0}));
    group.reduce(prologue, product.op.getLhs(),
                 [&](ReduceOp each) { return llvm::is_contained(reductions, each); });
    Value leads = b.compare(Builder::Predicate::eq, group.member, 0);
    kernel.ifThen(b.bitAnd(leads, kernel.isBelow(position, columns)), [&] {
      for (auto [which, value] : llvm::enumerate(values))
        WriteOp::create(b, toWords(b, prologue.emit(value)), kernel.shared,
                        kernel.emit(slot * kSlotBytes), start + which * columns * kSlotBytes,
                        kSlotBytes);
    });
    return SmallVector<Value>();
  };
  if (size > 1)
    emitColumn(group.position);
  else
    kernel.loop(group.position, kernel.emit(columns), std::max<int64_t>(kernel.threads, 1), {},
                [&](Value position, ValueRange) { return emitColumn(position); });
  if (kernel.machine.isGpu())
    BarrierOp::create(b);
}

void ColumnStatistics::define(DecodeEmitter &prologue, const Place &place) const {
  ScheduledKernel &kernel = prologue.kernel;
  Builder &b = kernel.b;
  for (auto [which, value] : llvm::enumerate(values)) {
    Type type = kernel.carrierOf(value.getType());
    Value words =
        ReadOp::create(b, Builder::withLanes(b.getI32Type(), elementBits(type) > 32 ? 2 : 1),
                       kernel.shared, kernel.emit(place.column.mod(columns) * kSlotBytes),
                       start + which * columns * kSlotBytes, kSlotBytes);
    prologue.define(value, fromWords(b, words, type));
  }
}

} // namespace fly
