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
      .Case([&](BarrierOp) {
        barrier(b);
        return Results(std::in_place);
      })
      .Case([&](ShuffleXorOp shuffle) {
        return Results({shuffleXor(b, shuffle.getValue(), shuffle.getMask())});
      })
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

} // namespace fly
