// PTX's mbarrier and bulk copy. A copy is done at once, so what would race is found from what each
// thread has waited for, and never by luck.
#pragma once

#include <cstdint>

namespace fly::simulator::signals {

void startBlock(uint32_t threadCount, uint32_t waveCount);

// Places are offsets into shared memory.

void init(uint64_t place, uint32_t arrivals);
/// `bytes` more must be copied before the phase ends.
void arrive(uint64_t place, uint32_t bytes);
void wait(uint64_t place, uint32_t parity);
void copy(uint64_t to, const void *from, uint32_t bytes, uint64_t place);

void readShared(uint64_t offset);

} // namespace fly::simulator::signals
