// Locks that a forked child never finds held by a thread that it does not have.
#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace fly::runtime {

/// The one lock of all tables. It is held for a look-up or an insertion, and never while taking
/// another.
std::unique_lock<std::mutex> lockTables();

/// A fork waits until no thread has one of these. They do not exclude each other.
class DelayFork {
public:
  DelayFork();
  ~DelayFork();
  DelayFork(const DelayFork &) = delete;
  DelayFork &operator=(const DelayFork &) = delete;
};

/// Values that are slow to make, and are kept. Those of different keys are made in parallel.
template <typename Key, typename Value>
class OnceMap {
public:
  /// Waits if another thread is making it. If `make` throws, the next caller tries again.
  template <typename Make>
  Value &get(const Key &key, Make make) {
    Entry *entry = nullptr;
    {
      auto tables = lockTables();
      entry = &entries[key];
      if (entry->value)
        return *entry->value;
    }
    DelayFork delay;
    std::scoped_lock making(entry->mutex);
    if (!entry->value) {
      Value value = make();
      auto tables = lockTables();
      entry->value.emplace(std::move(value));
    }
    return *entry->value;
  }

private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  std::map<Key, Entry> entries;
};

/// A table that is never destroyed, as other threads may use it while the process ends. Made as
/// its library loads, so no fork can interrupt that.
template <typename Table>
Table &lasting() noexcept {
  return *new Table; // NOLINT(bugprone-unhandled-exception-at-new)
}

} // namespace fly::runtime
