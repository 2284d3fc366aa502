// Which products share a kernel, and what follows them in it.
#pragma once

#include "Fusion/CostModel.h"

namespace fly::graph {

/// Takes a kernel for each product alone, in the function's order, with the product as its root.
/// Gives the kernels that remain when later ops, other than those of the `prologues`, have joined
/// those that they pay in.
std::vector<Group> addEpilogues(Dataflow &dataflow, ArrayRef<Group> products,
                                const DenseSet<Node *> &prologues);

} // namespace fly::graph
