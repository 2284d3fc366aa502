// Blocks that hand data to each other within a launch. Here they run one after the other, so a
// block would see all that earlier ones wrote; this faults unless it has waited for their flags.
#pragma once

#include <cstdint>

namespace fly::simulator::flags {

void startLaunch();
void startBlock();

// What the block that is running does with device memory.

void publish(uint64_t flag);
void await(uint64_t flag);
void write(uint64_t address, uint64_t bytes);
void read(uint64_t address);

} // namespace fly::simulator::flags
