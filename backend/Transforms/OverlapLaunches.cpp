// A kernel may start while the one before it in the stream drains. That one may have written any
// tensor, a weight too, so until it has ended this one only works out addresses. But where the
// runtime says that the weights are settled, a product also reads those of its first turn.
#include "Dialect/Builder.h"
#include "Runtime/KernelBinary.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

/// The next kernel counts on our wait being over when we admit it.
bool mustWait(Operation *root) {
  auto isDevice = [](Type type) {
    auto pointer = dyn_cast<PointerType>(type);
    return pointer && !pointer.getShared();
  };
  auto visit = [&](Operation *op) {
    return WalkResult(
        failure(isa<AdmitNextOp>(op) || llvm::any_of(op->getOperandTypes(), isDevice)));
  };
  return root->walk(visit).wasInterrupted();
}

/// Adds the value's op and those that lead to it, from `first` on. False if one has effects.
bool addPlainOps(Value value, Operation *first, DenseSet<Operation *> &ops) {
  Operation *op = value.getDefiningOp();
  if (!op || op->getBlock() != first->getBlock() || op->isBeforeInBlock(first) || ops.contains(op))
    return true;
  if (op->getNumRegions() != 0 || !isMemoryEffectFree(op) ||
      !llvm::all_of(op->getOperands(), [&](Value each) { return addPlainOps(each, first, ops); }))
    return false;
  ops.insert(op);
  return true;
}

class Waits {
public:
  explicit Waits(KernelOp kernel)
      : arguments(*kernel.getBody()), isProduct(kernel.getProductBlocks()),
        canBeTold(arguments.getNumArguments() < runtime::kSettledBits) {}

  void placeIn(Block &block) {
    for (Operation &op : block) {
      if (!mustWait(&op))
        continue;
      if (!isa<scf::IfOp>(op)) {
        placeBefore(&op);
        return;
      }
      for (Region &branch : op.getRegions())
        if (!branch.empty())
          placeIn(branch.front());
    }
  }

private:
  void placeBefore(Operation *op) {
    Builder b(op);
    auto wait = AwaitEarlierOp::create(b);
    if (!isProduct)
      return;
    // The next blocks then take each place as it falls free, and read their own first weights.
    wait->getBlock()->walk([](AdmitNextOp later) { later.erase(); });
    b.setInsertionPointAfter(wait);
    AdmitNextOp::create(b);
    if (canBeTold)
      readWeightsBefore(wait);
  }

  void readWeightsBefore(AwaitEarlierOp wait) {
    DenseSet<Operation *> ops;
    int64_t needed = 0;
    for (ReadOp read : wait->getBlock()->getOps<ReadOp>()) {
      auto tensor = dyn_cast<BlockArgument>(read.getPointer());
      if (tensor && read->hasAttr(kFirstTurnAttribute) &&
          addPlainOps(read.getOffset(), wait, ops)) {
        ops.insert(read);
        needed |= int64_t(1) << tensor.getArgNumber();
      }
    }
    if (needed == 0)
      return;
    Builder b(wait);
    if (!settled)
      settled = arguments.addArgument(b.getI64Type(), wait.getLoc());
    b.ifThen(b.compare(Builder::Predicate::ne, b.bitAnd(settled, needed), needed),
             [&] { AwaitEarlierOp::create(b); });
    for (Operation &op : llvm::make_early_inc_range(*wait->getBlock()))
      if (ops.contains(&op))
        op.moveBefore(wait);
  }

  Block &arguments;
  bool isProduct, canBeTold;
  Value settled;
};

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
    Waits(kernel).placeIn(*kernel.getBody());
}

} // namespace fly
