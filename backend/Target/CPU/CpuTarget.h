#pragma once

#include "Target/Target.h"

namespace fly {

/// Null if the chip is not of this family.
std::unique_ptr<Target> createCpuTarget(StringRef chip);

SmallVector<StringRef> knownCpuChips();
/// What a host needs to run the code of any of those but "cpu", as Linux lists it.
std::vector<std::string> flagsOfCpuLevel(StringRef chip);

} // namespace fly
