#pragma once

#include "Support/DType.h"

namespace fly {

/// A tensor that someone else owns. Strides are in elements.
struct TensorView {
  void *data = nullptr;
  const DType *dtype = nullptr;
  ArrayRef<int64_t> sizes = {};
  ArrayRef<int64_t> strides = {};

  /// The widest access that a kernel makes to unproven memory, in bytes.
  static constexpr uintptr_t kFullAlignment = 16;

  unsigned alignment() const {
    return 1U << llvm::countr_zero(reinterpret_cast<uintptr_t>(data) | kFullAlignment);
  }

  bool isEmpty() const { return llvm::is_contained(sizes, 0); }

  /// The elements from the first to the last one, gaps included.
  int64_t span() const {
    int64_t last = 0;
    for (auto [size, stride] : llvm::zip_equal(sizes, strides))
      last += (size - 1) * stride;
    return isEmpty() ? 0 : last + 1;
  }
};

inline std::string formatShape(ArrayRef<int64_t> sizes) {
  return llvm::formatv("[{0}]", llvm::make_range(sizes.begin(), sizes.end()));
}

} // namespace fly
