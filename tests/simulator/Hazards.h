// A wgmma runs in the background, and the PTX manual says what must come before and after it. The
// simulator multiplies at once, so it keeps track of what would still be in flight, and faults at
// each breach. A site is one wgmma in the kernel's text.
#pragma once

#include <cstdint>
#include <span>

namespace fly::simulator::hazards {

/// Forgets the block before. `shared` is the memory that a wgmma's descriptor points into.
void startBlock(std::span<char> shared, uint32_t threads);
std::span<char> sharedMemory();

// What the thread that is running does.

void writeOperand(uint64_t site);
void start(uint64_t site);
/// For the wgmma that was started last. The offset is from the start of shared memory.
void readShared(uint64_t offset, uint64_t bytes);
void readSums(uint64_t site);
void writeMemory(uint64_t address, uint64_t bytes);

void fenceRegisters();
void fenceProxy();
void commit();
void wait(uint32_t groupsLeft);
void passBarrier();

// For a kernel that may start while the last one still runs.

void awaitEarlier();
void touchTensor();

} // namespace fly::simulator::hazards
