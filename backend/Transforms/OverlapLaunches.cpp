// A kernel may start while the one before it in the stream drains. That one may have written any
// tensor, a weight too, so until it has ended this one only works out addresses.
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

bool touchesDeviceMemory(Operation *root) {
  auto isDevice = [](Type type) {
    auto pointer = dyn_cast<PointerType>(type);
    return pointer && !pointer.getShared();
  };
  auto visit = [&](Operation *op) {
    return WalkResult(failure(llvm::any_of(op->getOperandTypes(), isDevice)));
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
      return;
    }
    for (Region &branch : op.getRegions())
      if (!branch.empty())
        awaitBeforeFirstAccess(branch.front());
  }
}

/// Blocks that start early go wherever there is room. So a processor might get more than its share
/// while another is about to fall idle, and the launch would take as long as they all do. Shared
/// memory, with the driver's own part for each block, leaves no room for one more.
void keepBlocksApart(KernelOp kernel, const Machine &machine) {
  // With more blocks, the cache that is lost costs more than an uneven share.
  constexpr uint64_t kGranule = 1024, kMostShare = 2;
  std::optional<uint64_t> blocks = kernel.getProductBlocks();
  uint64_t share = llvm::divideCeil(blocks.value_or(0), machine.processors);
  if (share == 0 || share > kMostShare)
    return;
  for (SharedOp shared : kernel.getOps<SharedOp>())
    shared.setBytes(std::max<uint64_t>(shared.getBytes(),
                                       llvm::alignTo(machine.sharedBytes / (share + 1), kGranule)));
}

} // namespace

void overlapLaunches(KernelOp kernel, const Machine &machine) {
  if (!machine.overlapsLaunches)
    return;
  keepBlocksApart(kernel, machine);
  // A schedule that knows what comes before its kernel places the wait itself.
  bool waits = kernel.walk([](AwaitEarlierOp) { return WalkResult::interrupt(); }).wasInterrupted();
  if (!waits)
    awaitBeforeFirstAccess(*kernel.getBody());
}

} // namespace fly
