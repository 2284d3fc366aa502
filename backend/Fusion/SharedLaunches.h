#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Takes the kernels of products, in the order of their first roots. Makes one kernel, with a
/// section for each, of those that have the same few activations and do not wait for one another.
std::vector<Group> shareLaunches(Dataflow &dataflow, ArrayRef<Group> kernels);

} // namespace fly::graph
