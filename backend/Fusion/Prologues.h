#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Takes a kernel for each product alone. Where activations come from reductions of their own rows,
/// as a norm's do, and only such products read them, each of those kernels takes that work on.
/// Gives the nodes that are then needed nowhere else.
DenseSet<Node *> addPrologues(Dataflow &dataflow, MutableArrayRef<Group> products);

} // namespace fly::graph
