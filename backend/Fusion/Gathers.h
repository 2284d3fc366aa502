#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Whether it is a batch of products of one column each, as with experts.
bool hasSingleColumns(ProductOp product);

/// Has a kernel pick and repeat its inputs' elements itself, where nothing else reads the copies.
/// With `computes` it also takes in cheap arithmetic, as a mask has. Nodes in `claimed` stay out.
void inlineGathers(const Dataflow &dataflow, Group &kernel, const DenseSet<Node *> &claimed,
                   bool computes);

/// Where the node of a product also counts out the index of its weights, gives that a node of its
/// own: it is then worked out once for each row.
void storeCountedIndices(FuncOp function);

} // namespace fly::graph
