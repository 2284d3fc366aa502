#pragma once

#include "Intrinsics.h"

#include <span>

namespace fly::simulator {

/// Null if the intrinsic is no matrix instruction that has a model.
Model findMatrixModel(std::string_view name);

/// The memory that the descriptor of a wgmma points into.
void setSharedMemory(std::span<char> memory);

} // namespace fly::simulator
