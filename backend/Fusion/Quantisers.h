// The quantiser of a narrow product's activations is its prologue, at any batch. The scale that it
// finds for each row goes on to the epilogue, inside the kernel.
#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Makes a narrow product of each whose operands are bytes that were widened to `int32`.
void narrowWidenedProducts(FuncOp function);

/// Products that quantise one tensor in the same way get one quantiser, and so can share a launch.
void mergeQuantisers(FuncOp function);

/// Whether a tensor is computed from floats of its own size, as activations are and weights are
/// not.
bool isQuantised(const Dataflow &dataflow, Value tensor);

/// Adds its quantiser to the kernel of each narrow product. Gives the nodes that it took.
DenseSet<Node *> addQuantisers(Dataflow &dataflow, MutableArrayRef<Group> products);

} // namespace fly::graph
