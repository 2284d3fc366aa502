#pragma once

#include "Intrinsics.h"

namespace fly::simulator {

/// Null unless the intrinsic is one of AMX's.
Model findAmxModel(std::string_view name);

} // namespace fly::simulator
