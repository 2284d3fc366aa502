// Copies that a thread starts into shared memory. They land only when it waits for them, and until
// then nothing may read their bytes.
#pragma once

#include <cstdint>

namespace fly::simulator::copies {

void startBlock(uint32_t threads);

// What the thread that is running does. Places are offsets in shared memory.

void start(uint64_t to, const void *from, uint32_t bytes);
void commit();
/// Ends all that have been committed.
void wait();
void read(uint64_t place, uint64_t bytes);
void passBarrier();

} // namespace fly::simulator::copies
