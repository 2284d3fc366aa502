#pragma once

namespace fly {

/// Defines the private ops that compiled graphs call.
void registerRegionOps();

/// Takes a call and gives its program, both as JSON. The text lasts until the thread's next call.
using Planner = const char *(const char *call);

/// Defines the public ops.
void registerDirectOps(Planner *planner);

} // namespace fly
