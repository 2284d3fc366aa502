#include "Fusion/Gathers.h"
#include "Fusion/Outliner.h"
#include "Fusion/Partition.h"
#include "Fusion/Passes.h"

namespace fly::graph {

LogicalResult fuseAttention(FuncOp function) {
  if (llvm::all_of(function.getOps<NodeOp>(),
                   [](NodeOp node) { return node.getOps<AttentionOp>().empty(); }))
    return success();
  Dataflow dataflow(function);
  Partition partition(dataflow, /*takesAll=*/false);
  CostModel costs(dataflow);
  std::vector<Group> kernels;
  for (Node *node : dataflow.all()) {
    if (!node->has<AttentionOp>())
      continue;
    AttentionOp op = *node->spelled.getOps<AttentionOp>().begin();
    Group plain = {.roots = {node}};
    plain.inlineNode(node, dataflow);
    Group fused = plain;
    for (Value cached : {op.getKeys(), op.getValues()}) {
      Group decode = partition.groupOf(cached);
      if (!decode.nodes.empty() && costs.packedBitsOf(cached, decode) > 0)
        for (Node *step : decode.nodes)
          fused.inlineNode(step, dataflow);
    }
    Group &kernel = kernels.emplace_back(CostModel::fitsOneLaunch(fused) ? fused : plain);
    // Work on the queries is better off in the product that makes them.
    DenseSet<Node *> queries = {dataflow.producerOf(op.getQueries())};
    inlineGathers(dataflow, kernel, queries, /*computes=*/true);
  }
  outlineKernels(function, kernels);
  return success();
}

} // namespace fly::graph
