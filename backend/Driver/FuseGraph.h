#pragma once

#include "Prelude.h"
#include "Runtime/Regions.h"

namespace fly {

/// Runs fusion on the text of a module, and says what its framework must do. Throws at the user's
/// line if the program is wrong.
runtime::FusedGraph fuseGraph(StringRef text);

} // namespace fly
