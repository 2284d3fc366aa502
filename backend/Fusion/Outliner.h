#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Turns groups of a function's nodes into kernels, and puts launches in place of their roots.
/// It outdates the `Dataflow` that the groups come from.
void outlineKernels(FuncOp function, ArrayRef<Group> groups);

/// The kernel that a group would become, outside any module.
OwningOpRef<KernelOp> draftKernel(FuncOp function, const Group &group);

/// Builds a `graph.node` that is, or leads to, the framework's op that `like` is. It is opened.
NodeOp createNode(OpBuilder &builder, NodeOp like, bool inner,
                  function_ref<Value(ImplicitLocOpBuilder &)> spell);

} // namespace fly::graph
