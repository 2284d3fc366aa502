#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Builds the group's kernel, to see that its loops would not do heavy work over and over: that no
/// row of weights is multiplied twice, and that each reduction serves a whole row.
bool repeatsNoWork(FuncOp function, const Group &kernel);

} // namespace fly::graph
