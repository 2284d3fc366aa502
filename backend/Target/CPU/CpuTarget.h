#pragma once

#include "Target/Target.h"

namespace fly {

/// Null if the chip is not of this family.
std::unique_ptr<Target> createCpuTarget(StringRef chip);

SmallVector<StringRef> knownCpuChips();

} // namespace fly
