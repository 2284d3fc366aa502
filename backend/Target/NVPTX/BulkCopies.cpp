#include "Target/NVPTX/BulkCopies.h"

#include "Target/NVPTX/Nvvm.h"

namespace fly {

bool lowerBulkCopies(Builder &b, Operation *op, Target::AddressOf addressOf) {
  auto signalOf = [&](auto user) { return addressOf(user.getShared(), user.getSignal()); };
  auto word = [&](int64_t value) { return b.integer(b.getI32Type(), value); };
  if (auto init = dyn_cast<SignalInitOp>(op)) {
    nvvm::initBarrier(b, signalOf(init), word(init.getArrivals()));
  } else if (auto arrive = dyn_cast<SignalArriveOp>(op)) {
    nvvm::arriveAtBarrier(b, signalOf(arrive));
  } else if (auto copy = dyn_cast<BulkCopyOp>(op)) {
    Value from = addressOf(copy.getSource(), copy.getFrom());
    Value to = addressOf(copy.getShared(), copy.getTo()), signal = signalOf(copy);
    nvvm::copyInBulk(b, to, from, signal, word(copy.getBytes()));
  } else if (auto wait = dyn_cast<SignalWaitOp>(op)) {
    // As assembly, the loop stays out of LLVM's sight, and the main loop stays one block.
    Value address = LLVM::PtrToIntOp::create(b, b.getI32Type(), signalOf(wait));
    b.assembly("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
               "@!done bra again; }",
               "r,r,~{memory}", Type(), {address, wait.getLap()}, /*hasEffects=*/true);
  } else {
    return false;
  }
  return true;
}

} // namespace fly
