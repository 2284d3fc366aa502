#pragma once

#include "Target/Target.h"

namespace fly {

/// Null if the chip is not of this family.
std::unique_ptr<Target> createAmdgpuTarget(StringRef chip);

SmallVector<StringRef> knownAmdgpuChips();

} // namespace fly
