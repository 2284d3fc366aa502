#include "Schedule/Contract/Groups.h"

#include "Analysis/Dependence.h"
#include "Decode/DecodeEmitter.h"
#include "Schedule/Accesses.h"
#include "Support/Error.h"

namespace fly {
namespace {

constexpr int64_t kMostGroups = 1024, kSortingThreads = 1024, kBatchesAtOnce = 4,
                  kMostSortingBlocks = 32;
constexpr int64_t kCountBytes = 4, kCountsInRead = 4;

/// Whether the block's results depend on `source` other than through `gate`.
bool leaksPast(Block &block, Value source, Operation *gate) {
  llvm::SetVector<Operation *> reached(llvm::from_range, source.getUsers());
  for (size_t next = 0; next < reached.size(); ++next)
    if (Operation *op = block.findAncestorOpInBlock(*reached[next]); op != gate) {
      reached.insert(op);
      reached.insert_range(op->getUsers());
    }
  return reached.contains(block.getTerminator());
}

/// Of two values in a contract's regions, which each take the batch first.
bool isSameForEachBatch(Value left, Value right) {
  Operation *op = left.getDefiningOp(), *other = right.getDefiningOp();
  if (left == right || !op || !other) {
    auto isBatch = [](Value each) {
      return each == each.getParentBlock()->getArgument(0) &&
             isa<ContractOp>(each.getParentBlock()->getParentOp());
    };
    return left == right || (!op && !other && isBatch(left) && isBatch(right));
  }
  auto areSame = [](Value own, Value others) { return success(isSameForEachBatch(own, others)); };
  return OperationEquivalence::isEquivalentTo(op, other, areSame, nullptr,
                                              OperationEquivalence::IgnoreLocations |
                                                  OperationEquivalence::IgnoreDiscardableAttrs);
}

} // namespace

std::optional<GroupKey> GroupKey::of(ScheduledKernel &kernel, ContractOp op) {
  Block &weights = op.getRhs().front();
  if (kernel.sizeOf(op.getM()) != 1)
    return std::nullopt;
  DenseSet<Value> byBatch = dependentsOf(weights, weights.getArgument(0));
  DenseSet<Value> byElement = dependentsOf(weights, weights.getArguments().drop_front());
  for (CheckIndexOp index : weights.getOps<CheckIndexOp>()) {
    APInt groups;
    if (byBatch.contains(index) && !byElement.contains(index) &&
        matchPattern(index.getSize(), m_ConstantInt(&groups)) && groups.ule(kMostGroups) &&
        !groups.isZero() && !leaksPast(weights, weights.getArgument(0), index))
      return GroupKey{index, groups.getSExtValue()};
  }
  return std::nullopt;
}

/// A group's size is taken to have a Poisson distribution.
double expectedPanels(int64_t batches, int64_t groups, int64_t panel) {
  double mean = double(batches) / double(groups), panels = 0;
  auto most = static_cast<int64_t>(mean + 6 * std::sqrt(mean) + 6);
  double logChance = -mean;
  for (int64_t size = 1; size <= most; ++size) {
    logChance += std::log(mean / double(size));
    panels += std::exp(logChance) * double(llvm::divideCeil(size, panel));
  }
  return std::max(panels * double(groups), 1.0);
}

Groups::Groups(ScheduledKernel &kernel, ContractOp op)
    : kernel(kernel), panel(*op.getPanel()), batches(kernel.sizeOf(op.getBatches())), op(op),
      table(kernel.argument(op.getWorkspace().back())) {
  std::optional<GroupKey> found = GroupKey::of(kernel, op);
  if (!found)
    fail("a grouped fly.contract needs one column, and weights that one index picks");
  key = *found;
  panels = (batches + mostEmptySlots(key.groups, panel)).floorDiv(panel);
  // On NVIDIA a report is a call, and any call makes the assembler wait after each wgmma.
  if (op.getPhase() != Phase::Group)
    op.walk([&](CheckIndexOp check) {
      if (isSameForEachBatch(check, key.index))
        check->setAttr(kReportedAttribute, kernel.b.getUnitAttr());
    });
}

Value Groups::read(const IndexExpr &slot) const {
  return kernel.toIndex(ReadFieldsOp::create(kernel.b, kernel.b.getI32Type(), table,
                                             kernel.emit(slot), 0, 8 * kCountBytes, kCountBytes));
}

void Groups::write(Value word, Value slot) const {
  WriteOp::create(kernel.b, kernel.b.resize(word, 32), table, kernel.toIndex(slot), 0, kCountBytes);
}

Value Groups::panelsInUse() const { return read(panels * panel); }

IndexExpr Groups::batchIn(const IndexExpr &slot) const {
  return kernel.bindCounter(read(slot), batches + 1);
}

IndexExpr Groups::leaderOf(const IndexExpr &ofPanel) const {
  return kernel.bindCounter(read(ofPanel * panel), batches);
}

/// The threads share the indices out, and all wait at the end.
void Groups::forEachBelow(const IndexExpr &count,
                          function_ref<void(const IndexExpr &)> body) const {
  kernel.loop(thread, kernel.emit(count), std::max<int64_t>(kernel.threads, 1), {},
              [&](Value index, ValueRange) {
                body(kernel.bindCounter(index, count));
                return SmallVector<Value>();
              });
  if (kernel.machine.isGpu())
    BarrierOp::create(kernel.b);
}

/// Counts each wanted batch at its group's word, of those from the byte `counters` on. A thread
/// reads the indices of several before it counts any.
void Groups::countEach(int64_t counters, function_ref<Value(Value group)> isWanted,
                       function_ref<void(const IndexExpr &batch, Value earlier)> use) {
  Builder &b = kernel.b;
  int64_t together =
      kernel.machine.isGpu() && op.getTypicalM() > kSortingThreads ? kBatchesAtOnce : 1;
  IndexExpr stride = batches.ceilDiv(together);
  forEachBelow(stride, [&](const IndexExpr &first) {
    Indices own;
    SmallVector<Value> groups;
    for (int64_t next = 0; next < together; ++next) {
      own.push_back(kernel.clampBelow(first + stride * next, batches));
      groups.push_back(
          DecodeEmitter(kernel, 1, op.getRhs(), inEveryLane({own.back(), 0, 0})).emit(key.index));
    }
    for (int64_t next = 0; next < together; ++next)
      kernel.ifThen(b.bitAnd(isWanted(groups[next]),
                             kernel.isBelow(kernel.emit(first + stride * next), batches)),
                    [&] {
                      use(own[next],
                          CountOp::create(b, b.getI32Type(), kernel.shared,
                                          b.add(b.mul(groups[next], kCountBytes), counters)));
                    });
  });
}

/// Starts a group's cursor after the panels of the groups before it.
void Groups::placeGroup(const IndexExpr &group, int64_t cursors) const {
  Builder &b = kernel.b;
  Type word = b.getI32Type();
  Value own = b.resize(kernel.emit(group), 32), zero = b.integer(word, 0);
  auto panelsFor = [&](Value size) {
    return b.binary<arith::DivUIOp>(b.add(size, panel - 1), panel);
  };
  Value earlier =
      kernel
          .loop(kernel.emit(0), kernel.emit(group), kCountsInRead, zero,
                [&](Value first, ValueRange sum) {
                  Value sizes =
                      ReadOp::create(b, Builder::withLanes(word, kCountsInRead), kernel.shared,
                                     b.mul(first, kCountBytes), 0, kCountsInRead * kCountBytes);
                  Value total = sum.front();
                  for (unsigned lane = 0; lane < kCountsInRead; ++lane) {
                    Value isEarlier =
                        b.compare(Builder::Predicate::ult, b.add(b.resize(first, 32), lane), own);
                    total = b.add(total, b.select(isEarlier, panelsFor(b.lane(sizes, lane)), zero));
                  }
                  return SmallVector<Value>{total};
                })
          .front();

  Value offset = kernel.emit(group * kCountBytes), start = b.mul(earlier, panel);
  Value size = ReadOp::create(b, word, kernel.shared, offset, 0, kCountBytes),
        used = b.add(earlier, panelsFor(size));
  WriteOp::create(b, start, kernel.shared, offset, cursors, kCountBytes);
  kernel.ifThen(b.compare(Builder::Predicate::eq, own, key.groups - 1),
                [&] { write(used, kernel.emit(panels * panel)); });
}

/// Once the group's cursor is past its last batch.
void Groups::emptyRestOfPanel(const IndexExpr &group, const IndexExpr &inPanel,
                              int64_t cursors) const {
  Builder &b = kernel.b;
  Value end = kernel.toIndex(ReadOp::create(
      b, b.getI32Type(), kernel.shared, kernel.emit(group * kCountBytes), cursors, kCountBytes));
  Value taken = b.binary<arith::RemUIOp>(b.add(end, panel - 1), panel), own = kernel.emit(inPanel);
  kernel.ifThen(b.compare(Builder::Predicate::ugt, own, taken),
                [&] { write(kernel.emit(batches), b.add(b.sub(own, taken), b.sub(end, 1))); });
}

/// Every block counts all batches, and then places those of its own groups. A CPU has one thread do
/// it all.
void Groups::scheduleSort() {
  Builder &b = kernel.b;
  bool isGpu = kernel.machine.isGpu();
  auto counters = static_cast<int64_t>(llvm::alignTo(key.groups, kCountsInRead));
  int64_t cursors = counters * kCountBytes;
  kernel.reserveShared(2 * cursors);
  if (isGpu)
    kernel.threads = kernel.siblings.threads.value_or(kSortingThreads);
  int64_t blocks = isGpu ? std::gcd(key.groups, kMostSortingBlocks) : 1;
  thread = isGpu ? kernel.toIndex(ThreadIdOp::create(b)) : kernel.emit(0);
  Value item =
      kernel.toIndex(isGpu ? BlockIdOp::create(b).getResult() : WorkRangeOp::create(b).getBegin());
  kernel.ifThen(kernel.isBelow(item, blocks), [&] {
    auto isAny = [&](Value) { return b.integer(b.getI1Type(), 1); };
    auto isOwn = [&](Value group) {
      return b.compare(Builder::Predicate::eq, b.binary<arith::RemUIOp>(group, blocks), item);
    };
    forEachBelow(counters, [&](const IndexExpr &group) {
      WriteOp::create(b, b.integer(b.getI32Type(), 0), kernel.shared,
                      kernel.emit(group * kCountBytes), 0, kCountBytes);
    });
    countEach(0, isAny, [](const IndexExpr &, Value) {});
    forEachBelow(key.groups, [&](const IndexExpr &group) { placeGroup(group, cursors); });
    if (kernel.machine.overlapsLaunches)
      AdmitNextOp::create(b);
    countEach(cursors, isOwn,
              [&](const IndexExpr &batch, Value slot) { write(kernel.emit(batch), slot); });
    IndexExpr block = kernel.bindCounter(item, blocks);
    forEachBelow(key.groups / blocks * panel, [&](const IndexExpr &job) {
      emptyRestOfPanel(job.floorDiv(panel) * blocks + block, job.mod(panel), cursors);
    });
  });
  kernel.finish(blocks, 1);
}

} // namespace fly
