#include "Fusion/Partition.h"

#include "Fusion/Selection.h"

#include "llvm/ADT/IntEqClasses.h"

#include <set>

namespace fly::graph {
namespace {

/// A root looks for company among this many of the latest kernels that have one of its values.
constexpr size_t kMaxPartners = 8;

/// Whether it reads an operand at other indices than its own.
bool moves(const Node *node) {
  return node->has<ReshapeOp, PermuteOp, SliceOp, FlipOp, RepeatOp, UnfoldOp, BitcastOp, CatOp,
                   SetSliceOp, IndexOp, GatherOp>();
}

size_t countUses(const Node *reader, const Node *operand) {
  size_t count = 0;
  for (Operation &op : reader->op->getRegion(0).front())
    count += llvm::count(op.getOperands(), operand->result());
  return count;
}

} // namespace

Partition::Partition(Dataflow &dataflow, bool takesAll)
    : dataflow(dataflow), taken(selectNodes(dataflow, takesAll)), states(dataflow.size()) {
  cutDevicesAndReductions();
  cutLargeKernels(cutRepeatedWork());
  countStages();
  findRoots();
}

bool Partition::inlines(const Node *node, const Node *operand) const {
  return llvm::is_contained(of(node).inlined, operand);
}

std::pair<int64_t, bool> Partition::stageOf(const Node *node) const {
  return {of(node).stage, node->inBackward};
}

/// A reduction's result is stored before anything reads it more than once.
void Partition::cutDevicesAndReductions() {
  std::vector<bool> reduced(dataflow.size());
  for (Node *node : dataflow.all()) {
    if (!isTaken(node))
      continue;
    bool reduces = node->has<ReduceOp>();
    reduced[node->position] = reduces;
    for (Node *operand : node->operands) {
      if (!isTaken(operand) || !onOneDevice(node, operand))
        continue;
      if (reduced[operand->position]) {
        IndexExpr fewer = dataflow.countOf(operand->result()) - dataflow.countOf(node->result());
        if (reduces || fewer.range().low < 0)
          continue;
        reduced[node->position] = true;
      }
      of(node).inlined.push_back(operand);
    }
  }
}

/// Gives an upper bound on how often one element of a kernel evaluates each node.
std::vector<size_t> Partition::cutRepeatedWork() {
  // A path stands for the moves between a kernel's root and a node.
  std::vector<llvm::SmallDenseSet<uint32_t, 2>> paths(dataflow.size());
  std::vector<size_t> evaluations(dataflow.size());
  uint32_t pathCount = 1;
  for (Node *node : llvm::reverse(dataflow.all())) {
    if (!isTaken(node))
      continue;
    auto own = std::move(paths[node->position]);
    if (own.size() > CostModel::kMaxEvaluations && !node->isView() && !node->operands.empty()) {
      for (Node *user : node->users)
        llvm::erase(of(user).inlined, node);
      own.clear();
    }
    if (own.empty())
      own.insert(0);
    evaluations[node->position] = own.size();
    bool isMove = moves(node);
    // Operands that one node moves alike are still read at one index if they meet again.
    uint32_t firstPath = pathCount;
    for (Node *operand : of(node).inlined) {
      auto &theirs = paths[operand->position];
      if (!isMove) {
        theirs.insert_range(own);
        continue;
      }
      uint32_t count = own.size() * countUses(node, operand);
      theirs.insert_range(llvm::seq(firstPath, firstPath + count));
      pathCount = std::max(pathCount, firstPath + count);
    }
  }
  return evaluations;
}

/// Cuts each connected set of nodes, in the function's order, into pieces of bounded size.
void Partition::cutLargeKernels(ArrayRef<size_t> evaluations) {
  llvm::IntEqClasses components(dataflow.size());
  for (const Node *node : dataflow.all())
    for (const Node *operand : of(node).inlined)
      if (!operand->operands.empty())
        components.join(node->position, operand->position);
  components.compress();
  std::vector<size_t> totals(dataflow.size()), pieces(dataflow.size());
  for (const Node *node : dataflow.all()) {
    size_t &total = totals[components[node->position]];
    size_t piece = pieces[node->position] = total / CostModel::kMaxOps;
    total += node->isView() ? 0 : evaluations[node->position];
    llvm::erase_if(of(node).inlined, [&](const Node *operand) {
      return !operand->operands.empty() && pieces[operand->position] != piece;
    });
  }
}

void Partition::countStages() {
  for (const Node *node : dataflow.all()) {
    int64_t &stage = of(node).stage;
    for (const Node *operand : node->operands)
      stage = std::max(stage,
                       of(operand).stage + (isTaken(operand) && !inlines(node, operand) ? 1 : 0));
    for (Value integer : node->integers)
      stage = std::max(stage, of(dataflow.producerOf(integer)).stage);
  }
}

/// A view is stored only in place of a new tensor that nothing else can see.
bool Partition::canStore(const Node *node) const {
  if (node->needsKernel())
    return true;
  const Node *base = node;
  for (; base->isView(); base = base->operands.front())
    if (of(base).inlined.empty() || base->operands.front()->users.size() > 1)
      return false;
  if (base->isGenerator() && !base->isOpened())
    return false;
  auto bytes = [&](Value tensor) { return dataflow.countOf(tensor) * dtypeOf(tensor).bytes; };
  return base == node ||
         (bytes(node->result()) == bytes(base->result()) && !layoutOf(node->result()).getGaps());
}

void Partition::findRoots() {
  std::vector<bool> stored(dataflow.size()), computed(dataflow.size());
  for (const Node *node : llvm::reverse(dataflow.all())) {
    size_t position = node->position;
    if (stored[position] && isTaken(node) && canStore(node))
      computed[position] = of(node).isRoot = true;
    else if (stored[position] || node->isImpure())
      for (const Node *input : node->inputs)
        stored[input->position] = true;
    if (!computed[position])
      continue;
    for (const Node *operand : node->operands)
      (inlines(node, operand) ? computed : stored)[operand->position] = true;
    for (Value integer : node->integers)
      stored[dataflow.producerOf(integer)->position] = true;
  }
}

Group Partition::groupOf(Value tensor) const {
  Group group;
  Node *last = dataflow.producerOf(tensor);
  if (isTaken(last))
    group.nodes.insert(last);
  else
    group.inputs.insert(tensor);
  for (size_t next = 0; next < group.nodes.size(); ++next) {
    Node *node = group.nodes[next];
    for (Value value : node->tensors) {
      Node *operand = dataflow.producerOf(value);
      bool isReady = of(operand).isRoot && stageOf(operand) < stageOf(last);
      // A view of a stored tensor is free to recompute, even across a cut.
      bool isFree = isTaken(operand) && !of(operand).isRoot && onOneDevice(node, operand);
      if (!isReady && (isFree || inlines(node, operand)))
        group.nodes.insert(operand);
      else
        group.inputs.insert(value);
    }
  }
  return group;
}

bool Partition::canShare(const Group &kernel, const Group &other) const {
  Node *root = kernel.roots.front(), *otherRoot = other.roots.front();
  Value first = root->result(), second = otherRoot->result();
  bool isReshape = dataflow.countOf(first) == dataflow.countOf(second) &&
                   !layoutOf(first).getOrder() && !layoutOf(second).getOrder();
  if (stageOf(root) != stageOf(otherRoot) || !onOneDevice(root, otherRoot) ||
      root->spelled.getPhase() != otherRoot->spelled.getPhase() ||
      (!isReshape && shapeOf(first) != shapeOf(second)) ||
      kernel.roots.size() >= CostModel::kMaxResults)
    return false;
  Group both = kernel;
  both.absorb(other);
  return both.nodes.size() <= CostModel::kMaxOps &&
         both.countArguments() <= CostModel::kMaxArguments;
}

/// Each root joins the kernel that saves it the most. Sharing a launch is not enough: kernels with
/// no value in common would keep each other's results alive for longer.
std::vector<Group> Partition::kernels() const {
  CostModel costs(dataflow);
  std::vector<Group> kernels;
  DenseMap<Value, SmallVector<size_t, 2>> kernelsWith;
  for (Node *root : dataflow.all()) {
    if (!of(root).isRoot)
      continue;
    Group own = groupOf(root->result());
    own.roots = {root};
    SmallVector<Value> values(own.inputs.getArrayRef());
    for (const Node *node : own.nodes)
      values.push_back(node->result());

    std::set<size_t> partners;
    for (Value value : values) {
      ArrayRef<size_t> others = kernelsWith[value];
      for (size_t other : others.take_back(kMaxPartners))
        partners.insert(other);
    }
    size_t chosen = kernels.size();
    double saving = 0;
    for (size_t partner : partners)
      if (double shared = costs.sharedBy(kernels[partner], own).total();
          shared > saving && canShare(kernels[partner], own))
        std::tie(chosen, saving) = std::pair(partner, shared);
    (chosen < kernels.size() ? kernels[chosen] : kernels.emplace_back()).absorb(own);
    for (Value value : values) {
      auto &others = kernelsWith[value];
      if (!llvm::is_contained(ArrayRef(others).take_back(kMaxPartners), chosen))
        others.push_back(chosen);
    }
  }
  return kernels;
}

} // namespace fly::graph
