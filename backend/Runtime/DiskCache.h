// Compiled kernels on disk, one file each. The cache only ever saves time: an entry that is
// missing, damaged or not the one asked for is a miss, and a failed write is ignored.
#pragma once

#include "Runtime/KernelBinary.h"

namespace fly {

/// $FLY_TORCH_CACHE, or `fly-torch` in the user's cache folder. Empty if there is no such place.
std::string cacheFolder();

/// Names a kernel's IR, its target and this build.
std::string cacheKey(StringRef kernel, StringRef target);

std::optional<KernelBinary> readCache(StringRef key);
void writeCache(StringRef key, const KernelBinary &binary);

} // namespace fly
