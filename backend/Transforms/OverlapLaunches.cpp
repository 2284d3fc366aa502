// A kernel may start while the one before it in the stream drains. That one may have written any
// tensor, a weight too, so until it has ended this one only works out addresses and warms the cache
// that all processors share.
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

int64_t knob(const char *name, int64_t otherwise) { // KNOB
  const char *text = getenv(name);
  return text ? atoll(text) : otherwise;
}

bool touchesDeviceMemory(Operation *root) {
  auto visit = [](Operation *op) {
    auto isDevice = [](Type type) {
      auto pointer = dyn_cast<PointerType>(type);
      return pointer && !pointer.getShared();
    };
    bool touches = !isa<PrefetchOp>(op) && llvm::any_of(op->getOperandTypes(), isDevice);
    return touches ? WalkResult::interrupt() : WalkResult::advance();
  };
  return root->walk(visit).wasInterrupted();
}

void awaitBeforeFirstAccess(Block &block) {
  for (Operation &op : block) {
    if (!touchesDeviceMemory(&op))
      continue;
    if (!isa<scf::IfOp>(op)) {
      Builder b(&op);
      AwaitEarlierOp::create(b);
      if (knob("X_TRIGGER", 0) == 0)
        AdmitNextOp::create(b);
      return;
    }
    for (Region &branch : op.getRegions())
      if (!branch.empty())
        awaitBeforeFirstAccess(branch.front());
  }
}

/// The value, worked out again at the start of `block`. Null if that takes a read.
Value repeat(Builder &b, Value value, Block *block, IRMapping &mapping) {
  if (mapping.contains(value) || !block->getParent()->isAncestor(value.getParentRegion()))
    return mapping.lookupOrDefault(value);
  Operation *op = value.getDefiningOp();
  if (!op)
    return value.getParentBlock() == block ? value : Value();
  if (op->getNumRegions() != 0 || !(isMemoryEffectFree(op) || isa<UniformOp>(op)) ||
      !llvm::all_of(op->getOperands(), [&](Value each) { return repeat(b, each, block, mapping); }))
    return {};
  b.clone(*op, mapping);
  return mapping.lookup(value);
}

} // namespace

void warmFirstTurns(scf::ForOp loop, ArrayRef<ReadOp> reads) {
  int64_t bytes = 0;
  for (ReadOp read : reads)
    bytes += totalBits(read.getType()) / 8;
  std::optional<APInt> turns = loop.getStaticTripCount();
  int64_t budget = knob("X_BYTES", 128);
  if (!turns || bytes == 0 || budget == 0)
    return;
  Block *block = loop->getBlock();
  Builder b(&block->front());
  auto count = [&](int64_t value) { return b.integer(loop.getStep().getType(), value); };
  int64_t warmed = std::min(turns->getSExtValue(), llvm::divideCeilSigned(budget, bytes));
  b.loop(count(0), count(warmed), count(1), {}, [&](Value turn, ValueRange) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), turn);
    for (ReadOp read : reads)
      if (Value offset = repeat(b, read.getOffset(), block, mapping))
        PrefetchOp::create(b, read.getPointer(), offset, read.getDisplacement());
    return SmallVector<Value>();
  });
}

void overlapLaunches(KernelOp kernel, const Machine &machine) {
  if (!machine.overlapsLaunches || knob("X_OFF", 0))
    return;
  awaitBeforeFirstAccess(*kernel.getBody());
  Builder b(kernel);
  if (knob("X_TRIGGER", 0) == 1) {
    b.setInsertionPointToStart(kernel.getBody());
    AdmitNextOp::create(b);
  }
  if (knob("X_TRIGGER", 0) == 2) {
    bool any = false;
    kernel.walk([&](scf::ForOp loop) {
      if (loop.getNumResults() && !loop.getOps<BarrierOp>().empty()) {
        b.setInsertionPointAfter(loop);
        AdmitNextOp::create(b);
        any = true;
      }
    });
    b.setInsertionPointToStart(kernel.getBody());
    if (!any)
      AdmitNextOp::create(b);
  }
}

} // namespace fly
