#include "Copies.h"

#include "Hazards.h"
#include "Threads.h"

#include <cstring>

namespace fly::simulator::copies {
namespace {

constexpr uint32_t kNever = ~0U;

struct Copy {
  uint64_t to;
  const void *from;
  uint32_t bytes;
};

struct Thread {
  std::vector<Copy> started, committed;
  uint32_t barriers = 0;
};

/// Of four bytes: the barriers that a thread must have passed to read them, and to copy over them.
struct Word {
  uint32_t readableAfter = 0, freeAfter = 0;
};

thread_local std::vector<Thread> threads;
thread_local std::vector<Word> words;

Thread &self() { return threads[position().thread]; }

std::span<Word> wordsAt(uint64_t place, uint64_t bytes) {
  return std::span(words).subspan(place / 4, (place + bytes + 3) / 4 - place / 4);
}

} // namespace

void startBlock(uint32_t threadCount) {
  threads.assign(threadCount, {});
  words.assign((hazards::sharedMemory().size() + 3) / 4, {});
}

void start(uint64_t to, const void *from, uint32_t bytes) {
  if (to % bytes != 0 || to + bytes > hazards::sharedMemory().size())
    fault("a copy is misaligned or out of bounds");
  for (Word &word : wordsAt(to, bytes)) {
    if (word.freeAfter > self().barriers)
      fault("a copy overwrites what a wave may still read");
    word.readableAfter = kNever;
  }
  self().started.push_back({to, from, bytes});
}

void commit() {
  self().committed.insert(self().committed.end(), self().started.begin(), self().started.end());
  self().started.clear();
}

void wait() {
  for (auto [to, from, bytes] : self().committed) {
    std::memcpy(&hazards::sharedMemory()[to], from, bytes);
    for (Word &word : wordsAt(to, bytes))
      word.readableAfter = self().barriers + 1;
  }
  self().committed.clear();
}

void read(uint64_t place, uint64_t bytes) {
  for (Word &word : wordsAt(place, bytes)) {
    if (word.readableAfter == kNever)
      fault("shared memory is read with no wait for the copy that brings it");
    if (word.readableAfter > self().barriers)
      fault("shared memory is read with no barrier after the wait for its copy");
    word.freeAfter = self().barriers + 1;
  }
}

void passBarrier() { ++self().barriers; }

} // namespace fly::simulator::copies
