// The threads of one GPU block, run in turn as fibers on one host thread.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace fly::simulator {

struct Position {
  uint32_t thread, blockX, blockY;
};

/// Runs `kernel` once for each thread. Gives the first fault, or "".
///
/// A thread runs until it waits for others, so one that reads what another has yet to write, for
/// want of a barrier, sees stale memory. Odd blocks run their threads in reverse.
std::string runBlock(const std::function<void()> &kernel, uint32_t threads, uint32_t waveSize,
                     uint32_t blockX, uint32_t blockY);

// These are for the models of intrinsics, inside `runBlock`.

Position position();
uint32_t waveSize();

/// Ends the block.
[[noreturn]] void fault(std::string message);

void waitForBlock();
/// For the first `count` threads, of which this must be one.
void waitForThreads(uint32_t count);
void waitUntil(std::function<bool()> holds);

/// Waits until every lane of the wave has shared: the basis of shuffles and matrix instructions.
void shareInWave(std::span<const uint32_t> words);
std::span<const uint32_t> sharedBy(uint32_t lane);

} // namespace fly::simulator
