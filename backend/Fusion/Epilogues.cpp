#include "Fusion/Epilogues.h"

namespace fly::graph {
namespace {

/// Bounds the search from each node, and so keeps the pass linear.
constexpr size_t kMaxEpilogueNodes = 128;

/// The op that a value comes from, inside its node if it has one, if it only views or converts.
Operation *viewOrCastBehind(Value value) {
  if (auto node = value.getDefiningOp<NodeOp>())
    value = node.getYielded().front();
  Operation *op = value.getDefiningOp();
  return isa<ReshapeOp, PermuteOp, SliceOp, ConvertOp>(op) && isTensor(op->getOperand(0)) ? op
                                                                                          : nullptr;
}

Value withoutReshapes(Value value) {
  while (auto reshape = dyn_cast_if_present<ReshapeOp>(viewOrCastBehind(value)))
    value = reshape.getSource();
  return value;
}

Value originOf(Value value) {
  while (Operation *op = viewOrCastBehind(value))
    value = op->getOperand(0);
  return value;
}

/// Each call of `linear` flattens and casts its activations anew.
bool areEqual(Value left, Value right) {
  while (left.getType() == right.getType()) {
    left = withoutReshapes(left);
    right = withoutReshapes(right);
    if (left == right)
      return true;
    Operation *op = viewOrCastBehind(left), *other = viewOrCastBehind(right);
    if (!op || !other || left.getType() != right.getType() || op->getName() != other->getName() ||
        op->getAttrDictionary() != other->getAttrDictionary())
      return false;
    left = op->getOperand(0);
    right = other->getOperand(0);
  }
  return false;
}

bool inOnePass(Node *node, Node *other) {
  return node->inBackward == other->inBackward &&
         node->spelled.getPhase() == other->spelled.getPhase() && onOneDevice(node, other);
}

bool canShareLoop(Node *node, Node *other) {
  return inOnePass(node, other) && node->product.getWeight() == other->product.getWeight() &&
         shapeOf(node->product) == shapeOf(other->product) &&
         areEqual(node->product.getActivations(), other->product.getActivations());
}

/// Whether it is a scalar, or has a value for each channel as a bias does.
bool isSmall(Value tensor) {
  ArrayRef<AffineExpr> shape = shapeOf(tensor);
  return shape.empty() || llvm::all_of(shape.drop_back(), isOne);
}

/// Whether the framework's compiler has a kernel after the node anyway, which work before it joins
/// for nothing.
bool feedsFusibleOp(const Node *node) {
  return llvm::any_of(node->users, [](const Node *user) {
    if (auto opaque = dyn_cast<OpaqueOp>(user->op))
      return opaque.getFusible();
    return user->isView() ? feedsFusibleOp(user) : user->spelled && !user->product;
  });
}

class EpilogueFinder {
public:
  EpilogueFinder(Dataflow &dataflow, ArrayRef<Group> products)
      : dataflow(dataflow), costs(dataflow) {
    DenseMap<Value, SmallVector<Node *, 1>> loopsOver;
    for (const Group &kernel : products) {
      Node *node = kernel.roots.front();
      alone[node] = &kernel;
      auto &loops = loopsOver[originOf(node->product.getActivations())];
      auto *same = llvm::find_if(loops, [&](Node *other) { return canShareLoop(node, other); });
      loopOf[node] = same == loops.end() ? loops.emplace_back(node) : *same;
    }
    for (Node *node : dataflow.all())
      for (Node *operand : node->operands)
        if (!loopOf.contains(node) && loopOf.contains(operand) && canFollow(node, operand))
          loopOf.try_emplace(node, loopOf.lookup(operand));
  }

  /// From the last node to the first, so that each kernel gets the longest epilogue that pays.
  std::vector<Group> run() {
    std::vector<Group> kernels;
    DenseSet<Node *> claimed;
    for (Node *root : llvm::reverse(dataflow.all())) {
      if (!loopOf.contains(root) || claimed.contains(root) || root->hasOnly<ReshapeOp>())
        continue;
      llvm::SetVector<Node *> members = coneOf(root);
      if (std::optional<Group> kernel = kernelOf(members)) {
        claimed.insert_range(members);
        kernels.push_back(std::move(*kernel));
      }
    }
    std::ranges::reverse(kernels);
    return kernels;
  }

private:
  bool inLoop(Value value, Node *loop) const {
    return loopOf.lookup(dataflow.producerOf(value)) == loop;
  }

  /// Whether each element of the node needs only that element of the operand's products.
  bool canFollow(Node *node, Node *operand) {
    if (!node->hasOnly<NumberOp, ElementwiseOp, ConvertOp, ReshapeOp>() ||
        !node->spelled.getLayout().isRowMajor() || !inOnePass(node, operand))
      return false;
    return llvm::all_of(node->tensors, [&](Value tensor) {
      if (inLoop(tensor, loopOf.lookup(operand)))
        return dataflow.countOf(tensor) == dataflow.countOf(node->result());
      return isSmall(tensor) || dataflow.producerOf(tensor)->isGenerator();
    });
  }

  /// The root, and all between it and its products.
  llvm::SetVector<Node *> coneOf(Node *root) const {
    llvm::SetVector<Node *> members;
    members.insert(root);
    for (size_t next = 0; next < members.size() && members.size() <= kMaxEpilogueNodes; ++next)
      for (Node *operand : members[next]->operands)
        if (!members[next]->product && loopOf.lookup(operand) == loopOf.lookup(root))
          members.insert(operand);
    return members;
  }

  /// None if the members cannot be one kernel, or are better off apart.
  std::optional<Group> kernelOf(const llvm::SetVector<Node *> &members) {
    Node *root = members.front();
    auto products = llvm::filter_to_vector(members, [](Node *node) { return node->product; });
    if (members.size() > kMaxEpilogueNodes || products.size() > CostModel::kMaxAccumulators)
      return std::nullopt;
    Group kernel;
    Cost apart;
    for (Node *product : products) {
      kernel.absorb(*alone.at(product));
      apart += costs.of(*alone.at(product));
    }
    // No product may wait for another of its kernel.
    if (llvm::any_of(kernel.inputs,
                     [&](Value input) { return members.contains(dataflow.producerOf(input)); }))
      return std::nullopt;

    // The same ops, as a kernel of their own.
    Group rest = {.roots = {root}};
    kernel.roots = {root};
    for (Node *member : members) {
      auto outside = llvm::filter_to_vector(member->users,
                                            [&](Node *user) { return !members.contains(user); });
      // The kernel runs where the root was, so only later ops can read what else it stores.
      if (llvm::any_of(outside, [&](Node *user) { return user->position < root->position; }))
        return std::nullopt;
      if (member != root && !outside.empty())
        kernel.roots.push_back(member);
      if (member->product)
        continue;
      rest.nodes.insert(member);
      for (Value tensor : member->tensors) {
        Node *operand = dataflow.producerOf(tensor);
        if (operand->isGenerator() && onOneDevice(operand, root))
          rest.nodes.insert(operand);
        else if (!members.contains(operand))
          rest.inputs.insert(tensor);
      }
    }
    kernel.nodes.insert_range(rest.nodes);
    kernel.inputs.insert_range(rest.inputs);
    for (Node *product : products)
      rest.inputs.insert(product->result());
    if (kernel.roots.size() == 1 && !feedsFusibleOp(root))
      apart += costs.of(rest);

    bool pays = root->product || root->isOpened() || costs.of(kernel).total() < apart.total();
    if (!pays || kernel.roots.size() > CostModel::kMaxResults ||
        (!root->product && kernel.countArguments() > CostModel::kMaxArguments))
      return std::nullopt;
    return kernel;
  }

  Dataflow &dataflow;
  CostModel costs;
  DenseMap<Node *, const Group *> alone;
  /// For a product, and for what could follow it in its kernel: the first product that has its
  /// activations and its shape.
  DenseMap<Node *, Node *> loopOf;
};

} // namespace

std::vector<Group> addEpilogues(Dataflow &dataflow, ArrayRef<Group> products) {
  return EpilogueFinder(dataflow, products).run();
}

} // namespace fly::graph
