#pragma once

#include "Intrinsics.h"

namespace fly::simulator {

/// Null if the intrinsic is no matrix instruction or dot product that has a model.
Model findMatrixModel(std::string_view name);

} // namespace fly::simulator
