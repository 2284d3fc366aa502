#include "Hazards.h"

#include "Signals.h"
#include "Threads.h"

#include <algorithm>
#include <deque>
#include <set>

namespace fly::simulator::hazards {
namespace {

constexpr uint32_t kNever = ~0U;

struct Started {
  uint64_t site;
  /// The number of commits before it.
  uint32_t group;
  std::vector<uint64_t> wordsRead;
};

struct Thread {
  std::deque<Started> inFlight;
  uint32_t commits = 0, barriers = 0;
  bool hasFenced = false, hasAwaitedEarlier = false;
  std::set<uint64_t> unfencedSites;
  std::vector<uint64_t> unfencedWords;
};

/// Four bytes of shared memory.
struct Word {
  uint32_t readers = 0;
  /// The barriers that a thread must have passed for its wgmma to see the last write.
  uint32_t visibleAfter = 0;
};

thread_local std::span<char> memory;
thread_local std::vector<Thread> threads;
thread_local std::vector<Word> words;

Thread &self() { return threads[position().thread]; }

void requireEnded(uint64_t site, const std::string &breach) {
  auto found = std::ranges::find(self().inFlight, site, &Started::site);
  if (found != self().inFlight.end())
    fault(breach + (found->group == self().commits ? " before wgmma.commit_group"
                                                   : " before wgmma.wait_group"));
}

} // namespace

void startBlock(std::span<char> shared, uint32_t threadCount) {
  memory = shared;
  threads.assign(threadCount, {});
  words.assign((shared.size() + 3) / 4, {});
}

std::span<char> sharedMemory() { return memory; }

void writeOperand(uint64_t site) {
  requireEnded(site, "a register that a wgmma reads is written");
  self().unfencedSites.insert(site);
}

void start(uint64_t site) {
  if (!self().hasFenced || self().unfencedSites.contains(site))
    fault("a wgmma reads registers with no wgmma.fence after their writes");
  self().inFlight.push_back({site, self().commits, {}});
}

void readShared(uint64_t offset, uint64_t bytes) {
  if (offset + bytes > memory.size())
    fault("a wgmma reads out of bounds");
  signals::readShared(offset);
  for (uint64_t word = offset / 4; word < (offset + bytes) / 4; ++word) {
    if (words[word].visibleAfter == kNever)
      fault("a wgmma reads shared memory with no fence.proxy.async after its write");
    if (words[word].visibleAfter > self().barriers)
      fault("a wgmma reads shared memory with no barrier after its fence.proxy.async");
    ++words[word].readers;
    self().inFlight.back().wordsRead.push_back(word);
  }
}

void readSums(uint64_t site) { requireEnded(site, "the sums of a wgmma are read"); }

void writeMemory(uint64_t address, uint64_t bytes) {
  uint64_t offset = address - reinterpret_cast<uintptr_t>(memory.data());
  if (offset >= memory.size())
    return;
  for (uint64_t word = offset / 4; word * 4 < offset + bytes; ++word) {
    if (words[word].readers != 0)
      fault("shared memory that a wgmma reads is written before wgmma.wait_group");
    words[word].visibleAfter = kNever;
    self().unfencedWords.push_back(word);
  }
}

void fenceRegisters() {
  self().hasFenced = true;
  self().unfencedSites.clear();
}

void fenceProxy() {
  for (uint64_t word : self().unfencedWords)
    words[word].visibleAfter = self().barriers + 1;
  self().unfencedWords.clear();
}

void commit() { ++self().commits; }

void wait(uint32_t groupsLeft) {
  std::deque<Started> &inFlight = self().inFlight;
  for (; !inFlight.empty() && inFlight.front().group + groupsLeft < self().commits;
       inFlight.pop_front())
    for (uint64_t word : inFlight.front().wordsRead)
      --words[word].readers;
}

void awaitEarlier() { self().hasAwaitedEarlier = true; }

void touchTensor() {
  if (!self().hasAwaitedEarlier)
    fault("a kernel that starts early touches a tensor before griddepcontrol.wait");
}

void passBarrier() { ++self().barriers; }

} // namespace fly::simulator::hazards
