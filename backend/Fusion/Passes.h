// Fusion: which nodes share a kernel. Each step is a pass over the function that is being compiled.
#pragma once

#include "Dialect/Graph.h"

namespace mlir {
class OpPassManager;
} // namespace mlir

namespace fly::graph {

/// Makes opaque each node that no kernel can compute. One that eager refuses too is an error.
LogicalResult refuseUnsupported(FuncOp function);

/// Puts the nodes of each call's function in its place, or else an opaque op.
LogicalResult openCalls(FuncOp function);

/// Makes a kernel of each attention, with the decodes of its keys and values.
LogicalResult fuseAttention(FuncOp function);

/// Turns a broadcast multiplication of decoded weights and its sum into a product.
LogicalResult raiseProducts(FuncOp function);

/// Makes a kernel of the products that share their activations, with their decodes, prologue and
/// epilogues.
LogicalResult fuseProducts(FuncOp function);

/// Makes kernels of the norms, rotations and indexed writes that follow products of a small batch.
/// Leaves any other indexed write, or op that reduces twice, to the framework.
LogicalResult fuseGlue(FuncOp function);

/// Makes opaque the chains of nodes that the framework computes as well as we would.
LogicalResult standAside(FuncOp function);

/// Gives a reduction with few results and many terms two steps.
LogicalResult splitReductions(FuncOp function);

/// Makes kernels of the other nodes that are ours.
LogicalResult fuseMaps(FuncOp function);

/// All of these, in this order. Products go first, so that the rest sees only the decodes that
/// something else needs.
void buildFusionPipeline(OpPassManager &manager);

void registerFusionPasses();

} // namespace fly::graph
