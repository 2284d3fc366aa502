#pragma once

#include "Prelude.h"

namespace fly {

/// Whether FLY_TORCH_LOG is set to anything but "" or "0".
bool loggingEnabled();

/// Writes to standard error if logging is on.
void log(const Twine &message);

} // namespace fly
