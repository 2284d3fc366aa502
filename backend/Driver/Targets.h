#pragma once

#include "Runtime/Device.h"
#include "Target/Target.h"

namespace fly {

/// Throws, naming the known chips, if there is no such chip.
std::unique_ptr<Target> createTarget(StringRef chip);

SmallVector<StringRef> knownChips();

/// `runtime` is "cpu", "cuda" or "hip". A device stays open until the process ends.
Device &getDevice(StringRef runtime, int ordinal);

} // namespace fly
