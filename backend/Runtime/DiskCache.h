// Compiled kernels on disk, one Executable each.
#pragma once

#include "Runtime/Executable.h"

#include <optional>

namespace fly::runtime {

/// $FLY_TORCH_CACHE, or `fly-torch` in the user's cache folder. Empty if there is no such place.
std::string cacheFolder();

/// None if there is no entry. Throws if it is damaged, or not the one asked for.
std::optional<KernelBinary> readCache(const std::string &key);
/// A reader sees the whole entry or none. Throws if it cannot be written.
void writeCache(const Chip &chip, const KernelBinary &binary);

} // namespace fly::runtime
