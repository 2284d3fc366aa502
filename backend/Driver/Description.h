// What the call of an op says about its kernel: a digest, and then the `graph.kernel` in Base64,
// because Inductor pastes it into C++ unescaped. So a graph from Inductor's cache, where our pass
// does not run, still knows its kernels, and a warm call reads only the digest.
//
// The text has the user's source lines, and the digest leaves them out: like layers are one kernel.
#pragma once

#include "Dialect/Graph.h"

namespace fly {

/// Graph IR of any kind, verified.
OwningOpRef<ModuleOp> parseGraph(MLIRContext &context, StringRef text);

/// The kernel must be in no module.
std::string describe(graph::KernelOp kernel);

/// Throws if the description is damaged.
OwningOpRef<graph::KernelOp> parseDescription(MLIRContext &context, StringRef description);

/// Position `i` gets the tensor that was at `order[i]`.
void reorderTensors(graph::KernelOp kernel, ArrayRef<int64_t> order);

/// With its locations, as aliases.
std::string printWithLocations(Operation *op);

} // namespace fly
