#include "Target/GpuTarget.h"

#include "Runtime/KernelBinary.h"
#include "Target/Portable.h"

namespace fly {

Machine GpuTarget::gpuMachine(unsigned waveSize, unsigned accessAlignment) {
  return {.blockThreads = 128,
          .waveSize = waveSize,
          .tileStoreBytes = 16,
          .tileLoadBytes = 16,
          .maxTile = 64,
          .minLanes = 1,
          .maxLanes = 32,
          .widestAccess = 16,
          .accessAlignment = accessAlignment,
          .permuteEntries = 8,
          .registerTableEntries = 16};
}

std::optional<SmallVector<Value>> GpuTarget::lower(Builder &b, Operation *op) const {
  using Results = std::optional<SmallVector<Value>>;
  return llvm::TypeSwitch<Operation *, Results>(op)
      .Case([&](ThreadIdOp) { return Results({threadId(b)}); })
      .Case([&](BlockIdOp) {
        Value row = b.mul(b.resize(blockId(b, 'y'), 64), runtime::kGridWidth);
        return Results({b.add(row, b.resize(blockId(b, 'x'), 64))});
      })
      .Case([&](BarrierOp wait) {
        barrier(b, wait.getThreads());
        return Results(std::in_place);
      })
      .Case([&](ShuffleXorOp shuffle) {
        return Results({shuffleXor(b, shuffle.getValue(), shuffle.getMask())});
      })
      .Case([&](PriorityOp) { return Results(std::in_place); })
      .Case([&](MatrixStepOp step) { return Results({matrixStep(b, step)}); })
      .Case([&](DotPairOp dot) { return Results({dotByMultiplyAdds(b, dot)}); })
      .Case([&](MaskAndFlipOp logic) {
        return Results({maskAndFlip(b, logic.getWord(), logic.getMask(), logic.getFlip())});
      })
      .Case([&](AssertOp check) {
        // As in eager, a bad index stops the kernel and a zero divisor gives some value.
        if (check.getFault() == Fault::IndexOutOfRange)
          b.ifThen(b.bitXor(check.getCondition(), 1), [&] { LLVM::Trap::create(b); });
        return Results(std::in_place);
      })
      .Case([&](LookupOp lookup) -> Results {
        if (laneCount(lookup.getTable().getType()) > machine.registerTableEntries ||
            laneCount(lookup.getType()) == 1 || elementBits(lookup.getType()) == 1)
          return std::nullopt;
        return Results({lookUpByPermutes(b, lookup, *this)});
      })
      .Default(std::nullopt);
}

bool GpuTarget::lowerTransfer(Builder &b, Operation *op, AddressOf addressOf) const {
  if (auto copy = dyn_cast<CopyStartOp>(op); copy && copy.getBytes() == machine.copyBytes) {
    Value from = addressOf(copy.getSource(), copy.getFrom());
    Value to = addressOf(copy.getShared(), copy.getTo());
    startCopy(b, copy, from, to,
              b.mul(b.bitAnd(threadId(b), machine.waveSize - 1), copy.getBytes()));
  } else if (isa<CopyWaitOp>(op) && machine.copyBytes != 0) {
    waitForCopies(b);
  } else if (auto set = dyn_cast<PublishOp>(op)) {
    publish(b, set, addressOf(set.getPointer(), set.getOffset()));
  } else if (auto wait = dyn_cast<AwaitPublishedOp>(op)) {
    awaitPublished(b, wait, addressOf(wait.getPointer(), wait.getOffset()));
  } else {
    return false;
  }
  return true;
}

void GpuTarget::publish(Builder &b, PublishOp op, Value flag) const {
  orderDeviceMemory(b, LLVM::AtomicOrdering::release);
  barrier(b, op.getThreads());
  b.ifThen(b.compare(Builder::Predicate::eq, threadId(b), 0), [&] {
    auto store = LLVM::StoreOp::create(b, b.integer(b.getI32Type(), 1), flag, /*alignment=*/4);
    store.setOrdering(LLVM::AtomicOrdering::release);
    store.setSyncscope(deviceScope());
  });
}

void GpuTarget::awaitPublished(Builder &b, AwaitPublishedOp op, Value flag) const {
  auto poll = [&](OpBuilder &, Location, ValueRange) {
    auto load = LLVM::LoadOp::create(b, b.getI32Type(), flag, /*alignment=*/4);
    load.setOrdering(LLVM::AtomicOrdering::acquire);
    load.setSyncscope(deviceScope());
    scf::ConditionOp::create(b, b.compare(Builder::Predicate::eq, load, 0), ValueRange());
  };
  b.ifThen(b.compare(Builder::Predicate::eq, threadId(b), 0), [&] {
    scf::WhileOp::create(b, TypeRange(), ValueRange(), poll,
                         [&](OpBuilder &, Location, ValueRange) { scf::YieldOp::create(b); });
  });
  barrier(b, op.getThreads());
  orderDeviceMemory(b, LLVM::AtomicOrdering::acquire);
}

} // namespace fly
