#pragma once

#include "Runtime/Tensor.h"
#include "Runtime/Threads.h"

#include <memory>
#include <unordered_map>

namespace fly::runtime {

/// What warm calls look up, by all the facts that it depends on. It starts afresh when it is full.
template <typename Value, size_t Capacity>
class RecentMap {
public:
  /// No lock is held during `make`, so two threads may both run it.
  template <typename Make>
  std::shared_ptr<const Value> get(Integers facts, Make make) {
    std::string_view key(reinterpret_cast<const char *>(facts.data()), facts.size_bytes());
    {
      auto lock = lockTables();
      if (auto found = entries.find(key); found != entries.end())
        return found->second;
    }
    auto value = std::make_shared<const Value>(make());
    auto lock = lockTables();
    if (entries.size() >= Capacity)
      entries.clear();
    return entries[std::string(key)] = value;
  }

private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, std::shared_ptr<const Value>, Hash, std::equal_to<>> entries;
};

} // namespace fly::runtime
