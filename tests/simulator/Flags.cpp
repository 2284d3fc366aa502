#include "Flags.h"

#include "Threads.h"

#include <unordered_map>

namespace fly::simulator::flags {
namespace {

struct Write {
  uint64_t block;
  /// The flags that its block had set before it.
  uint32_t published;
};

/// By the address of a word, and of a flag.
thread_local std::unordered_map<uint64_t, Write> writes, setters;
/// By block: the flags that it has set, as far as the running one knows.
thread_local std::unordered_map<uint64_t, uint32_t> seen;
thread_local uint64_t block;

} // namespace

void startLaunch() {
  writes.clear();
  setters.clear();
}

void startBlock() {
  ++block;
  seen.clear();
}

void publish(uint64_t flag) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel's own pointer, whose bounds are checked.
  if (*reinterpret_cast<const uint32_t *>(flag) != 0)
    fault("a flag is set that has not been cleared");
  setters[flag] = {block, ++seen[block]};
}

void await(uint64_t flag) {
  auto found = setters.find(flag);
  if (found == setters.end())
    fault("a block waits for a flag that no earlier block sets");
  seen[found->second.block] = found->second.published;
}

void write(uint64_t address, uint64_t bytes) {
  for (uint64_t word = address; word < address + bytes; word += 4)
    writes[word] = {block, seen[block]};
}

void read(uint64_t address) {
  auto found = writes.find(address);
  if (found != writes.end() && found->second.block != block &&
      seen[found->second.block] <= found->second.published)
    fault("a block reads what another one wrote with no wait for its flag");
}

} // namespace fly::simulator::flags
