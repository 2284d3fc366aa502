#pragma once

#include "Runtime/Device.h"
#include "Target/Target.h"

namespace fly {

/// Takes a name, or `runtime::Device::target()`. Throws, naming the known chips, if there is no
/// such chip.
std::unique_ptr<Target> createTarget(StringRef chip);

SmallVector<StringRef> knownChips();

/// What an executable records of the chip that it needs.
runtime::Chip describeChip(StringRef chip);

} // namespace fly
