#pragma once

#include "Prelude.h"

namespace fly {

/// Links an object file into a shared object, for HIP or the host to load.
std::string linkSharedObject(StringRef object);

} // namespace fly
