#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// The value that a product's activations are views and casts of.
Value originOfActivations(ProductOp product);

/// Whether two products multiply equal activations, from the same side and in the same pass.
bool shareActivations(Node *node, Node *other);

} // namespace fly::graph
