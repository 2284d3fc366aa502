// The way through the compiler. Every function here may be called from any thread.
#pragma once

#include "Import/Specialization.h"
#include "Runtime/Device.h"
#include "Runtime/Signature.h"

namespace fly {

/// Throws a `NodeError` if the region has a node that cannot be compiled.
void checkRegion(const RegionGraph &region, const Specialization &specialization);

/// The region as the text of a `fly.kernel`, which is the same for every chip.
std::string importKernel(const RegionGraph &region, const Specialization &specialization);

Signature readSignature(StringRef kernel);

/// The kernel, with its tensors assumed to be aligned as given.
std::string withAlignments(StringRef kernel, ArrayRef<unsigned> alignments);

/// What a kernel looks like on the way to its binary.
struct Listings {
  std::string llvm;
  std::string assembly;
  /// The weights that a block decodes in one turn of a product's loop; otherwise 0.
  int64_t turnSize = 0;
};

KernelBinary compileKernel(StringRef kernel, StringRef chip, Listings *listings = nullptr);

struct LoadedKernel {
  SizeFormula work;
  Launcher launcher;

  /// `sizes` are the arguments of type `index`, once more.
  void launch(MutableArrayRef<int64_t> arguments, ArrayRef<int64_t> sizes, Queue queue) const {
    if (int64_t items = work.evaluate(sizes); items > 0)
      launcher(arguments, items, queue);
  }
};

/// Takes the kernel from memory or the disk cache, or else compiles it.
const LoadedKernel &loadKernel(StringRef kernel, Device &device, StringRef chip);

} // namespace fly
