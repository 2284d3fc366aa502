#include "Signals.h"

#include "Hazards.h"
#include "Threads.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace fly::simulator::signals {
namespace {

/// A count of arrivals for each wave.
using Clock = std::vector<uint32_t>;

struct Signal {
  uint32_t arrivals, missing, phases = 0;
  int64_t bytesOwed = 0;
  /// As of now, and as of the last phase's end.
  Clock arrived, released;
};

struct Copied {
  uint64_t end, place;
  uint32_t phase;
  /// The arrival of each wave that follows its last read.
  Clock readUntil;
};

struct Thread {
  Clock known;
  /// By signal: how many have ended, as far as it knows.
  std::map<uint64_t, uint32_t> phases;
};

thread_local std::map<uint64_t, Signal> signals;
thread_local std::map<uint64_t, Copied> copies;
thread_local std::vector<Thread> threads;
thread_local Clock arrivals;

uint32_t wave() { return position().thread / waveSize(); }

Signal &signalAt(uint64_t place) {
  auto found = signals.find(place);
  if (found == signals.end())
    fault("an mbarrier is used before its mbarrier.init");
  return found->second;
}

void endPhaseIfDone(Signal &signal) {
  if (signal.missing != 0 || signal.bytesOwed != 0)
    return;
  signal.missing = signal.arrivals;
  signal.released = signal.arrived;
  ++signal.phases;
}

} // namespace

void startBlock(uint32_t threadCount, uint32_t waveCount) {
  signals.clear();
  copies.clear();
  arrivals.assign(waveCount, 0);
  threads.assign(threadCount, {arrivals, {}});
}

void init(uint64_t place, uint32_t count) {
  if (place % 8 != 0 || place + 8 > hazards::sharedMemory().size())
    fault("an mbarrier is misaligned or out of bounds");
  signals.insert_or_assign(place, Signal{count, count, 0, 0, arrivals, arrivals});
}

void arrive(uint64_t place, uint32_t bytes) {
  Signal &signal = signalAt(place);
  if (signal.missing-- == 0)
    fault("an mbarrier has too many arrivals");
  if (bytes == 0)
    signal.arrived[wave()] = ++arrivals[wave()];
  signal.bytesOwed += bytes;
  endPhaseIfDone(signal);
}

void wait(uint64_t place, uint32_t parity) {
  Signal &signal = signalAt(place);
  waitUntil([&] { return signal.phases % 2 != parity; });
  Thread &self = threads[position().thread];
  self.phases[place] = signal.phases;
  std::ranges::transform(self.known, signal.released, self.known.begin(), std::ranges::max);
}

void copy(uint64_t to, const void *from, uint32_t bytes, uint64_t place) {
  if (to % 16 != 0 || bytes % 16 != 0 || to + bytes > hazards::sharedMemory().size())
    fault("a bulk copy is misaligned or out of bounds");
  const Clock &known = threads[position().thread].known;
  for (auto &[start, earlier] : copies)
    if (start < to + bytes && to < earlier.end &&
        !std::ranges::equal(known, earlier.readUntil, std::greater_equal()))
      fault("a bulk copy overwrites what a wave may still read");
  Signal &signal = signalAt(place);
  copies.insert_or_assign(to, Copied{to + bytes, place, signal.phases, Clock(known.size())});
  std::memcpy(&hazards::sharedMemory()[to], from, bytes);
  signal.bytesOwed -= bytes;
  endPhaseIfDone(signal);
}

void readShared(uint64_t offset) {
  auto after = copies.upper_bound(offset);
  if (after == copies.begin() || offset >= std::prev(after)->second.end)
    return;
  Copied &copied = std::prev(after)->second;
  if (threads[position().thread].phases[copied.place] <= copied.phase)
    fault("a wgmma reads what a bulk copy brings with no wait for its mbarrier");
  copied.readUntil[wave()] = arrivals[wave()] + 1;
}

} // namespace fly::simulator::signals
