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
  for (Value value : op.getColumnValues())
    if (!llvm::is_contained(values, value))
      values.push_back(value);
  DenseSet<Value> changing = dependentsOf(lhs, lhs.getArguments().back());
  llvm::copy_if(lhs.getOps<ReduceOp>(), std::back_inserter(reductions),
                [&](ReduceOp each) { return !changing.contains(each); });
}

int64_t ColumnStatistics::bytesForThread() const {
  // A block has at most two columns for each thread.
  return std::ssize(reductions) * ThreadGroup::kSharedBytes + std::ssize(values) * 2 * kSlotBytes;
}

int64_t ColumnStatistics::bytesForColumn() const { return std::ssize(values) * kSlotBytes; }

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
    place = product.inOp(place);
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
  if (size > 1) {
    emitColumn(group.position);
  } else {
    Value end = kernel.emit(columns);
    if (!kernel.machine.isGpu())
      end = b.binary<arith::MinSIOp>(end, kernel.emit(product.columns - corner.column));
    kernel.loop(group.position, end, std::max<int64_t>(kernel.threads, 1), {},
                [&](Value position, ValueRange) { return emitColumn(position); });
  }
  if (kernel.machine.isGpu())
    BarrierOp::create(b);
}

Value ColumnStatistics::stagedPlaceOf(Product &product, const IndexExpr &column) const {
  return product.kernel.emit((stagedAt + column * bytesForColumn()).floorDiv(product.stagedUnit()));
}

Value ColumnStatistics::read(Product &product, size_t which, const IndexExpr &column) const {
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  Type type = kernel.carrierOf(values[which].getType());
  Type words = Builder::withLanes(b.getI32Type(), elementBits(type) > 32 ? 2 : 1);
  if (columns == 0)
    return fromWords(b,
                     ReadOp::create(b, words, product.stagedActivations(),
                                    stagedPlaceOf(product, column), which * kSlotBytes, kSlotBytes),
                     type);
  return fromWords(b,
                   ReadOp::create(b, words, kernel.shared,
                                  kernel.emit(column.mod(columns) * kSlotBytes),
                                  start + which * columns * kSlotBytes, kSlotBytes),
                   type);
}

void ColumnStatistics::stage(Product &product, const IndexExpr &column) const {
  Builder &b = product.kernel.b;
  for (size_t which = 0; which < values.size(); ++which)
    WriteOp::create(b, toWords(b, read(product, which, column)), product.stagedActivations(),
                    stagedPlaceOf(product, column), which * kSlotBytes, kSlotBytes);
}

void ColumnStatistics::define(Product &product, DecodeEmitter &prologue, const Place &place) const {
  for (auto [which, value] : llvm::enumerate(values))
    prologue.define(value, read(product, which, place.column));
}

void ColumnStatistics::defineArguments(Product &product, DecodeEmitter &epilogue,
                                       const Place &place) const {
  for (auto [value, argument] :
       llvm::zip_equal(product.op.getColumnValues(), product.op.getColumnArguments()))
    epilogue.define(argument,
                    read(product, llvm::find(values, value) - values.begin(), place.column));
}

} // namespace fly
