// A thread that loads 16 bytes of 4-bit codes has 64 bytes of bf16 to store. If it stored them
// itself, each store instruction of a wave would touch a quarter of every line it reaches. So the
// block trades 16-byte pieces through shared memory, and neighbouring threads store neighbours.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

class StagedStores {
public:
  StagedStores(ScheduledKernel &kernel, Value thread) : kernel(kernel), thread(thread) {}

  /// Puts this thread's tile into shared memory, if that pays and there is room.
  bool tryStage(StoreOp store, std::deque<DecodeEmitter> &runs);

  /// Waits for the block, and stores what its first `activeThreads` threads have staged.
  void flush(Value activeThreads);

private:
  /// Contiguous pieces that each thread has.
  struct Chunk {
    /// Where they start in shared memory.
    int64_t start;
    int64_t pieceCount;
    int64_t displacement;
  };
  struct Staged {
    Value pointer;
    /// Where shared memory has each thread's offset into the output.
    int64_t offsets;
    SmallVector<Chunk> chunks;
  };

  int64_t allocate(int64_t bytes);
  Value slotAddress(Value slot);

  ScheduledKernel &kernel;
  Value thread;
  int64_t sharedBytes = 0;
  SmallVector<Staged> staged;
};

} // namespace fly
