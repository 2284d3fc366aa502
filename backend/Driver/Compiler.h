// From the text of a `fly.kernel` to a binary. These may be called from any thread.
#pragma once

#include "Prelude.h"
#include "Runtime/Compiler.h"

namespace fly {

/// The caches know a kernel by its plain text, and errors and logs by the user's source lines.
struct KernelText {
  std::string plain, located;
};

/// Takes each kernel from memory or the disk cache, and compiles the rest in parallel.
std::vector<runtime::KernelBinary> compileKernels(ArrayRef<KernelText> kernels, StringRef chip);

void keepVariant(StringRef kernel, StringRef chip, int64_t variant);

/// Always compiles.
runtime::Listing listKernel(StringRef kernel, StringRef chip);

} // namespace fly
