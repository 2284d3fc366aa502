#include "Fusion/SharedLaunches.h"

#include "Fusion/Activations.h"
#include "Fusion/CostModel.h"

namespace fly::graph {
namespace {

Node *firstProductOf(const Group &kernel) {
  return *llvm::find_if(kernel.nodes, [](const Node *node) { return node->product; });
}

/// For each kernel, the most kernels that must run one after the other before it. So two with equal
/// counts do not wait for one another, whichever others have been joined.
SmallVector<int64_t> countStages(Dataflow &dataflow, ArrayRef<Group> kernels) {
  std::vector<int64_t> after(dataflow.size());
  SmallVector<int64_t> stages;
  for (Node *node : dataflow.all()) {
    for (Node *input : node->inputs)
      after[node->position] = std::max(after[node->position], after[input->position]);
    if (stages.size() == kernels.size() || kernels[stages.size()].roots.front() != node)
      continue;
    const Group &kernel = kernels[stages.size()];
    int64_t &stage = stages.emplace_back(0);
    for (Node *member : kernel.nodes)
      for (Node *input : member->inputs)
        stage = std::max(stage, after[input->position]);
    for (Node *root : kernel.roots)
      after[root->position] = stage + 1;
  }
  return stages;
}

} // namespace

std::vector<Group> shareLaunches(Dataflow &dataflow, ArrayRef<Group> kernels) {
  CostModel costs(dataflow);
  std::vector<Group> launches;
  DenseMap<std::pair<Value, int64_t>, SmallVector<size_t, 1>> open;
  for (auto [kernel, stage] : llvm::zip_equal(kernels, countStages(dataflow, kernels))) {
    Node *product = firstProductOf(kernel);
    auto tryJoining = [&](size_t launch) {
      if (!shareActivations(firstProductOf(launches[launch]), product))
        return false;
      Group joined = launches[launch];
      joined.absorb(kernel);
      if (!CostModel::fitsOneLaunch(joined))
        return false;
      launches[launch] = std::move(joined);
      return true;
    };
    auto &alike = open[{originOfActivations(product->product), stage}];
    if (costs.hasFewColumns(product->product) && llvm::any_of(alike, tryJoining))
      continue;
    alike.push_back(launches.size());
    launches.push_back(kernel);
  }
  return launches;
}

} // namespace fly::graph
