#include "Fusion/CostModel.h"

#include "Fusion/Chains.h"
#include "Import/Exactness.h"

namespace fly::graph {
namespace {

// Only the orders of magnitude matter. These are a large GPU's: 2 us for a launch, 3 TB/s, and ten
// operations in the time of a byte.
constexpr double kBytesPerLaunch = 6e6, kBytesPerOperation = 0.1;

/// Integers with fewer bits than this for each weight only choose weights, as token ids do.
constexpr double kLeastBitsPerWeight = 0.25;

} // namespace

Cost &Cost::operator+=(const Cost &other) {
  launches += other.launches;
  bytes += other.bytes;
  operations += other.operations;
  return *this;
}

double Cost::total() const {
  return launches * kBytesPerLaunch + bytes + operations * kBytesPerOperation;
}

double CostModel::elementsOf(Value tensor) const {
  DenseI64ArrayAttr repeats = layoutOf(tensor).getRepeats();
  double count = 1;
  for (auto [dim, size] : llvm::enumerate(shapeOf(tensor)))
    if (!repeats || !llvm::is_contained(repeats.asArrayRef(), static_cast<int64_t>(dim)))
      count *= static_cast<double>(dataflow.exampleOf(size));
  return count;
}

// An empty tensor counts for a little, so that a graph divides as it would for other sizes.
Cost CostModel::ofReading(Value tensor) const { return {.bytes = std::max(bytesOf(tensor), 1.0)}; }

Cost CostModel::ofComputing(const Node &node) const {
  return {.operations = node.isView() ? 1 : std::max(elementsOf(node.result()), 1.0)};
}

bool CostModel::fitsOneLaunch(const Group &kernel) {
  size_t targets = llvm::count_if(kernel.roots, [](Node *root) { return root->has<PutOp>(); });
  return kernel.countArguments() <= kMaxArguments && kernel.sections.size() <= kMaxSections &&
         kernel.roots.size() <= (targets > 0 ? targets + kMaxResultsBesideTargets : kMaxResults);
}

Cost CostModel::of(const Group &kernel) const {
  Cost cost = {.launches = 1};
  for (Value input : kernel.inputs)
    cost += ofReading(input);
  for (const Node *node : kernel.nodes)
    cost += ofComputing(*node);
  for (const Node *root : kernel.roots)
    cost.bytes += bytesOf(root->result());
  return cost;
}

Cost CostModel::sharedBy(const Group &kernel, const Group &other) const {
  Cost cost;
  for (Value input : other.inputs)
    if (kernel.inputs.contains(input))
      cost += ofReading(input);
  for (Node *node : other.nodes)
    if (kernel.nodes.contains(node))
      cost += ofComputing(*node);
  return cost;
}

double CostModel::packedBitsOf(Value weights, const Group &decode) const {
  double bits = 0, count = elementsOf(weights);
  // A function of a float for each weight is an activation, such as a softmax under a mask.
  auto isDense = [&](Value input) { return isPlainFloat(input) && elementsOf(input) >= count; };
  if (llvm::any_of(decode.inputs, isDense) &&
      llvm::any_of(decode.nodes, [](const Node *node) { return anyOp(node, isApproximate); }))
    return 0;
  // A matrix that an index picks from a stack many times is stored once.
  double repeats = 1;
  for (const Node *node : decode.nodes)
    for (IndexOp index : NodeOp(node->spelled).getOps<IndexOp>())
      if (shapeOf(index).size() >= 3 &&
          shapeOf(index).drop_front() == shapeOf(index.getSource()).drop_front())
        repeats = std::max(
            repeats,
            double(dataflow.exampleOf(shapeOf(index).front())) /
                std::max<double>(dataflow.exampleOf(shapeOf(index.getSource()).front()), 1));
  count /= repeats;
  for (Value input : decode.inputs)
    bits += isPlainFloat(input) ? 0 : bytesOf(input) * 8;
  return count > 0 && bits >= kLeastBitsPerWeight * count ? bits / count : 0;
}

} // namespace fly::graph
