// Each section of a kernel is scheduled as a kernel of its own, and their work items are then laid
// end to end. No item does two sections, so they all use the same shared memory.
#include "Import/Sizes.h"
#include "Schedule/Schedule.h"
#include "Schedule/ScheduledKernel.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

int64_t rowsOf(Operation *section) {
  auto contract = dyn_cast<ContractOp>(section);
  APInt rows;
  if (!contract || !matchPattern(contract.getN(), m_ConstantInt(&rows)))
    return 0;
  return rows.getSExtValue() * std::ssize(contract.getWeights());
}

/// The largest product chooses the threads of a block, unless they are given. Nothing if another
/// section cannot do with them.
SmallVector<KernelOp> scheduleEach(KernelOp kernel, const Machine &machine,
                                   std::optional<int64_t> threads) {
  SmallVector<int64_t> rows = llvm::map_to_vector(sectionsOf(kernel), rowsOf);
  auto order = llvm::to_vector(llvm::seq(rows.size()));
  llvm::sort(order,
             [&](size_t a, size_t b) { return std::pair(rows[b], a) < std::pair(rows[a], b); });
  SmallVector<KernelOp> parts;
  for (size_t position : order) {
    Siblings siblings = {siblingRows(kernel, position), threads};
    parts.push_back(scheduleSection(copyWithOnly(kernel, position), machine, siblings));
    threads = parts.front().getThreads();
  }
  if (llvm::all_equal(llvm::map_range(parts, [](KernelOp each) { return each.getThreads(); })))
    return parts;
  for (KernelOp part : parts)
    part.erase();
  return {};
}

/// Moves a part's body in, to run for `count` items from `first` on.
void addPart(ScheduledKernel &whole, KernelOp part, const IndexExpr &first,
             const IndexExpr &count) {
  Builder &b = whole.b;
  Value start = b.resize(whole.emit(first), 64), items = b.resize(whole.emit(count), 64);
  SmallVector<Value> own;
  Value hasWork;
  if (whole.machine.isGpu()) {
    own = {b.sub(BlockIdOp::create(b), start)};
    hasWork = b.compare(Builder::Predicate::ult, own[0], items);
  } else {
    auto range = WorkRangeOp::create(b);
    Value begin = b.binary<arith::MaxSIOp>(b.sub(range.getBegin(), start), 0);
    own = {begin, b.binary<arith::MinSIOp>(b.sub(range.getEnd(), start), items)};
    hasWork = b.compare(Builder::Predicate::slt, own[0], own[1]);
  }
  part.walk([&](Operation *op) {
    if (!isa<BlockIdOp, WorkRangeOp, SharedOp>(op))
      return;
    op->replaceAllUsesWith(isa<SharedOp>(op) ? ValueRange(whole.shared->getResults())
                                             : ValueRange(own));
    op->erase();
  });
  whole.ifThen(hasWork, [&] {
    IRRewriter(b).inlineBlockBefore(part.getBody(), b.getInsertionBlock(), b.getInsertionPoint(),
                                    whole.kernel.getBody()->getArguments());
  });
}

/// The fewest, which leaves every section the registers that it counted on.
void agreeOnResidents(KernelOp kernel) {
  uint32_t fewest = UINT32_MAX;
  kernel.walk([&](RoleOp role) { fewest = std::min(fewest, role.getResidents()); });
  kernel.walk([&](RoleOp role) { role.setResidents(fewest); });
}

void join(KernelOp algorithm, const Machine &machine, ArrayRef<KernelOp> parts) {
  ScheduledKernel whole(algorithm, machine);
  Indices symbols = llvm::map_to_vector<4>(algorithm.getSizeSymbols(),
                                           [&](Value symbol) { return whole.sizeOf(symbol); });
  int64_t sharedBytes = 0, itemSize = 1;
  for (KernelOp part : parts) {
    for (SharedOp shared : part.getOps<SharedOp>())
      sharedBytes = std::max<int64_t>(sharedBytes, shared.getBytes());
    itemSize = std::max<int64_t>(itemSize, *part.getItemSize());
  }
  if (sharedBytes > 0)
    whole.reserveShared(sharedBytes);
  KernelOp largest = parts.front();
  whole.threads = largest.getThreads().value_or(0);
  whole.kernel.setTurnSize(largest.getTurnSize());
  if (llvm::all_of(parts, [](KernelOp each) { return each.getProductBlocks().has_value(); }))
    whole.kernel.setProductBlocks(llvm::sum_of(
        llvm::map_range(parts, [](KernelOp each) { return *each.getProductBlocks(); })));

  IndexExpr work;
  for (KernelOp part : parts) {
    IndexExpr items = indexOf(part.getWork()->getResult(0), symbols);
    addPart(whole, part, work, items);
    work = work + items;
    part.erase();
  }
  agreeOnResidents(whole.kernel);
  whole.finish(work, itemSize);
  cleanUp(whole.kernel);
}

} // namespace

KernelOp copyWithOnly(KernelOp kernel, size_t kept) {
  auto copy = cast<KernelOp>(OpBuilder(kernel).clone(*kernel));
  for (auto [position, section] : llvm::enumerate(sectionsOf(copy)))
    if (position != kept)
      section->erase();
  return copy;
}

int64_t siblingRows(KernelOp kernel, size_t position) {
  SmallVector<int64_t> rows = llvm::map_to_vector(sectionsOf(kernel), rowsOf);
  return llvm::sum_of(rows) - rows[position];
}

void scheduleKernel(KernelOp kernel, const Machine &machine) {
  if (sectionsOf(kernel).size() == 1) {
    scheduleSection(kernel, machine, {});
    return;
  }
  SmallVector<KernelOp> parts = scheduleEach(kernel, machine, std::nullopt);
  // Every schedule can do with the machine's own number.
  join(kernel, machine,
       parts.empty() ? scheduleEach(kernel, machine, machine.blockThreads) : parts);
}

} // namespace fly
