#pragma once

#include "Runtime/Tensor.h"
#include "Runtime/Threads.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <unordered_map>
#include <vector>

namespace fly::runtime {

/// Gives the new end. For so few integers, `std::copy` is slower.
inline int64_t *append(int64_t *end, Integers values) {
  for (int64_t value : values)
    *end++ = value;
  return end;
}

/// What warm calls look up, by all the facts that it depends on. It starts afresh when it is full.
template <typename Value, size_t Capacity>
class RecentMap {
public:
  /// No lock is held during `make`, so two threads may both run it.
  template <typename Make>
  std::shared_ptr<const Value> get(Integers facts, Make make) {
    {
      auto lock = lockTables();
      if (auto found = entries.find(facts); found != entries.end())
        return found->second;
    }
    auto value = std::make_shared<const Value>(make());
    auto lock = lockTables();
    if (entries.size() >= Capacity)
      entries.clear();
    return entries[{facts.begin(), facts.end()}] = value;
  }

private:
  /// The library's hash of bytes takes several times as long.
  struct Hash {
    using is_transparent = void;
    size_t operator()(Integers facts) const {
      uint64_t hash = 0;
      for (int64_t fact : facts)
        hash = std::rotl(hash, 11) + fact * uint64_t(0x9E3779B97F4A7C15);
      return hash;
    }
  };

  struct Equal {
    using is_transparent = void;
    bool operator()(Integers left, Integers right) const {
      return std::equal(left.begin(), left.end(), right.begin(), right.end());
    }
  };

  std::unordered_map<std::vector<int64_t>, std::shared_ptr<const Value>, Hash, Equal> entries;
};

} // namespace fly::runtime
