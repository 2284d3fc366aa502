#pragma once

#include "Runtime/SizeFormula.h"

namespace fly::runtime {

/// A grid is this many blocks wide, and as tall as it needs to be. That keeps the threads in a row
/// below 2^32, which HIP requires.
constexpr int64_t kGridWidth = int64_t(1) << 20;

/// CUDA takes more shared memory than this only if each launch asks for it.
constexpr int64_t kCudaStaticSharedBytes = 48 << 10;

/// A kernel that starts early may take one more argument, if it has fewer than this. Its bit `i`
/// says that the launch before does not touch the memory of argument `i`.
constexpr size_t kSettledBits = 63;

/// What a host kernel writes to its fault word, besides 0.
enum class HostFault : uint8_t { IndexOutOfRange = 1, DivisionByZero = 2 };

/// A compiled kernel, and what a launch must know of it. Packages hold these, so the way that a
/// kernel is called, with the constants above, is part of the stored format.
struct KernelBinary {
  /// A digest of its source, its chip and the compiler's build.
  std::string key;
  std::string name;
  /// A code object, PTX or a host shared object.
  std::string code;
  /// The work items, as a function of the kernel's size arguments. On a GPU an item is a block.
  SizeFormula work;
  /// The elements that one item covers.
  int64_t itemSize = 1;
  int64_t blockThreads = 0;
  /// Of a block, or of a CPU thread.
  int64_t sharedBytes = 0;
};

} // namespace fly::runtime
