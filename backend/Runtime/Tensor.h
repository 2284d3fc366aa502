#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fly::runtime {

using Integers = std::span<const int64_t>;

struct ScalarType {
  /// PyTorch's name, without "torch.".
  std::string_view name;
  int64_t bytes;

  static std::span<const ScalarType> all();
  /// Throws if there is no such type.
  static const ScalarType &named(std::string_view name);
};

/// Memory that someone else owns. Strides are in elements. With no type it is a bare address.
struct Tensor {
  void *data = nullptr;
  const ScalarType *type = nullptr;
  Integers sizes = {}, strides = {};
};

/// The widest access that a kernel makes to unproven memory, in bytes.
constexpr int64_t kFullAlignment = 16;

inline int64_t alignmentOf(const void *address) {
  auto bits = reinterpret_cast<intptr_t>(address) | kFullAlignment;
  return bits & -bits;
}

/// As in "float32[2, 3]".
std::string describe(const ScalarType &type, Integers sizes);

} // namespace fly::runtime
