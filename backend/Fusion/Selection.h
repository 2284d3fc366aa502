#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Chooses the nodes that our kernels compute, products aside: by position, whether each is taken.
///
/// Those are the ops on integers, bools and packed floats, the float ops that carry on from such
/// data, and the float ops that only feed them. The framework's compiler does the rest as well.
std::vector<bool> selectNodes(Dataflow &dataflow, bool takesAll);

} // namespace fly::graph
