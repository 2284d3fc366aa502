#include "Threads.h"

#include <algorithm>
#include <memory>
#include <ucontext.h>

namespace fly::simulator {
namespace {

constexpr size_t kStackBytes = size_t(256) << 10;

enum class State : uint8_t { Ready, WaitsForWave, WaitsForBlock, WaitsForSome, Polls, Done };

struct Fiber {
  ucontext_t context = {};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  State state = State::Ready;
  std::function<bool()> awaited;
  /// What it passes to its wave, and what it passed when the wave last met.
  std::vector<uint32_t> offered, shared;
};

struct Block {
  const std::function<void()> *kernel = nullptr;
  std::vector<Fiber> fibers;
  ucontext_t scheduler = {};
  Position position = {};
  uint32_t waveSize = 0, awaitedThreads = 0;
  std::string fault;
};

thread_local Block block;

void suspend(State state) {
  Fiber &fiber = block.fibers[block.position.thread];
  fiber.state = state;
  swapcontext(&fiber.context, &block.scheduler);
}

/// Wakes the fibers if all of them are in this state.
bool release(std::span<Fiber> fibers, State state) {
  if (!std::ranges::all_of(fibers, [&](const Fiber &fiber) { return fiber.state == state; }))
    return false;
  for (Fiber &fiber : fibers) {
    fiber.state = State::Ready;
    fiber.shared = fiber.offered;
  }
  return true;
}

} // namespace

std::string runBlock(const std::function<void()> &kernel, uint32_t threads, uint32_t waveSize,
                     uint32_t blockX, uint32_t blockY) {
  block.kernel = &kernel;
  block.waveSize = waveSize;
  block.awaitedThreads = 0;
  block.fault.clear();
  block.fibers.resize(threads);
  for (Fiber &fiber : block.fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    fiber.state = State::Ready;
    makecontext(
        &fiber.context,
        [] {
          (*block.kernel)();
          suspend(State::Done);
        },
        0);
  }

  for (bool woken = true; woken;) {
    for (uint32_t turn = 0; turn < threads && block.fault.empty(); ++turn) {
      block.position = {blockX % 2 == 0 ? turn : threads - 1 - turn, blockX, blockY};
      Fiber &fiber = block.fibers[block.position.thread];
      if (fiber.state == State::Ready)
        swapcontext(&block.scheduler, &fiber.context);
    }
    if (!block.fault.empty())
      return block.fault;
    woken = release(block.fibers, State::WaitsForBlock);
    if (block.awaitedThreads != 0)
      woken |= release(std::span(block.fibers).first(block.awaitedThreads), State::WaitsForSome);
    for (Fiber &fiber : block.fibers)
      if (fiber.state == State::Polls && fiber.awaited())
        woken |= release({&fiber, 1}, State::Polls);
    for (uint32_t first = 0; first < threads; first += waveSize)
      woken |= release(std::span(block.fibers).subspan(first, waveSize), State::WaitsForWave);
  }
  return release(block.fibers, State::Done) ? "" : "threads wait for others that never arrive";
}

Position position() { return block.position; }

uint32_t waveSize() { return block.waveSize; }

void fault(std::string message) {
  block.fault = std::move(message);
  suspend(State::Done);
  std::abort();
}

void waitForBlock() { suspend(State::WaitsForBlock); }

void waitForThreads(uint32_t count) {
  if (block.position.thread >= count || count > block.fibers.size() || count % block.waveSize != 0)
    fault("only a barrier of a block's first waves is modelled");
  block.awaitedThreads = count;
  suspend(State::WaitsForSome);
}

void waitUntil(std::function<bool()> holds) {
  if (holds())
    return;
  block.fibers[block.position.thread].awaited = std::move(holds);
  suspend(State::Polls);
}

void shareInWave(std::span<const uint32_t> words) {
  block.fibers[block.position.thread].offered.assign(words.begin(), words.end());
  suspend(State::WaitsForWave);
}

std::span<const uint32_t> sharedBy(uint32_t lane) {
  uint32_t thread = block.position.thread;
  return block.fibers[thread - thread % block.waveSize + lane].shared;
}

} // namespace fly::simulator
