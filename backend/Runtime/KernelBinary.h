#pragma once

#include "Support/SizeFormula.h"

namespace fly {

/// CUDA takes more shared memory than this only if each launch asks for it.
constexpr int64_t kCudaStaticSharedBytes = 48 << 10;

/// A compiled kernel, and what a launch must know of it.
struct KernelBinary {
  std::string name;
  /// A code object, PTX or a host object file.
  std::string code;
  /// The work items, as a function of the kernel's size arguments. On a GPU an item is a block.
  SizeFormula work;
  /// The elements that one item covers.
  int64_t itemSize = 1;
  int64_t blockThreads = 0;
  /// Of a block, or of a CPU thread.
  int64_t sharedBytes = 0;
};

} // namespace fly
