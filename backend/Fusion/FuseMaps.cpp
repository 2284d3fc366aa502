#include "Fusion/Outliner.h"
#include "Fusion/Partition.h"
#include "Fusion/Passes.h"

namespace fly::graph {
namespace {

/// The node with which a kernel comes to have too many arguments.
Node *findOverflow(const Group &kernel) {
  SmallVector<Node *> nodes = kernel.sortedNodes();
  DenseSet<Value> arguments;
  return *llvm::find_if(nodes, [&](const Node *node) {
    arguments.insert_range(node->integers);
    arguments.insert_range(llvm::make_filter_range(
        node->tensors, [&](Value each) { return kernel.inputs.contains(each); }));
    return arguments.size() > CostModel::kMaxArguments;
  });
}

} // namespace

LogicalResult fuseMaps(FuncOp function) {
  std::string reason =
      llvm::formatv("its kernel needs over {0} arguments", CostModel::kMaxArguments);
  while (true) {
    Dataflow dataflow(function);
    std::vector<Group> kernels = Partition(dataflow, function.getTakesAll()).kernels();
    llvm::SetVector<Node *> overflows;
    for (const Group &kernel : kernels)
      if (kernel.countArguments() > CostModel::kMaxArguments)
        overflows.insert(findOverflow(kernel));
    if (overflows.empty()) {
      outlineKernels(function, kernels);
      return success();
    }
    for (Node *node : overflows) {
      if (node->isOpened())
        return emitError(node->op->getLoc(), reason);
      refuse(node->spelled, reason);
    }
  }
}

} // namespace fly::graph
