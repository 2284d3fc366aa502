#include "Fusion/Epilogues.h"

#include "Fusion/Activations.h"
#include "Fusion/SmallInputs.h"
#include "Fusion/Trial.h"

namespace fly::graph {
namespace {

/// Bounds the search from each node, and so keeps the pass linear.
constexpr size_t kMaxEpilogueNodes = 128;

bool canShareLoop(Node *node, Node *other) {
  return shareActivations(node, other) && shapeOf(node->product) == shapeOf(other->product) &&
         dtypeOf(node->product.getWeights()) == dtypeOf(other->product.getWeights());
}

class EpilogueFinder {
public:
  EpilogueFinder(Dataflow &dataflow, ArrayRef<Group> products, const DenseSet<Node *> &prologues)
      : dataflow(dataflow), costs(dataflow), claimed(prologues) {
    DenseMap<Value, SmallVector<Node *, 1>> loopsOver;
    for (const Group &kernel : products) {
      Node *node = kernel.roots.front();
      alone[node] = &kernel;
      auto &loops = loopsOver[originOfActivations(node->product)];
      auto *same = llvm::find_if(loops, [&](Node *other) { return canShareLoop(node, other); });
      loopOf[node] = same == loops.end() ? loops.emplace_back(node) : *same;
    }
    for (Node *node : dataflow.all())
      if (!loopOf.contains(node) && !claimed.contains(node))
        follow(node);
  }

  /// From the last node to the first, so that each kernel gets the longest epilogue that pays.
  std::vector<Group> run() {
    std::vector<Group> kernels;
    for (Node *root : llvm::reverse(dataflow.all())) {
      if (!loopOf.contains(root) || claimed.contains(root) || root->isView() ||
          root->hasOnly<ReshapeOp>())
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
  /// Of several loops, a node can only follow the last: a residual follows its layer.
  void follow(Node *node) {
    Node *loop = nullptr;
    for (Node *operand : node->operands)
      if (Node *own = loopOf.lookup(operand); own && (!loop || own->position > loop->position))
        loop = own;
    auto inLoop = [&](Value tensor) { return loopOf.lookup(dataflow.producerOf(tensor)) == loop; };
    if (!loop || !node->spelled || node->product || !inOnePass(node, loop) ||
        llvm::any_of(node->operands, [](Node *operand) { return operand->has<PutOp>(); }))
      return;

    bool isAligned = node->hasOnly<NumberOp, ElementwiseOp, ConvertOp, ReshapeOp>() &&
                     node->spelled.getLayout().isRowMajor();
    bool readsMore = false;
    for (Value tensor : node->tensors) {
      Node *operand = dataflow.producerOf(tensor);
      if (inLoop(tensor))
        isAligned &= !moved.contains(operand) &&
                     dataflow.countOf(tensor) == dataflow.countOf(node->result());
      else
        readsMore |= !isSmall(tensor) && !operand->isGenerator() && !isScaleOf(loop, tensor);
    }
    // An epilogue reads and writes one element at a time, which suits only a few of them.
    if ((!isAligned || readsMore) &&
        !(costs.hasFewColumns(loop->product) && (node->isPointwiseOrMove() || node->has<PutOp>())))
      return;
    loopOf[node] = loop;
    if (!isAligned)
      moved.insert(node);
  }

  /// Whether a narrow product's kernel has the tensor anyway, or it has a value for each row.
  bool isScaleOf(Node *loop, Value tensor) const {
    return loop->product.getNarrow() &&
           (isOne(shapeOf(tensor).back()) ||
            alone.at(loop)->nodes.contains(dataflow.producerOf(tensor)));
  }

  bool feedsKernel(const Node *node) const {
    return llvm::any_of(node->users, [&](Node *user) {
      return claimed.contains(user) || (user->isView() && feedsKernel(user));
    });
  }

  /// Whether the framework's compiler has a kernel after the node anyway, which work before it
  /// joins for nothing. That kernel would come too late for one of ours that reads the node.
  bool feedsFusibleOp(const Node *node) const {
    return !node->has<PutOp>() && !feedsKernel(node) && llvm::any_of(node->users, [&](Node *user) {
      if (auto opaque = dyn_cast<OpaqueOp>(user->op))
        return opaque.getFusible() && !isSplitUp(user);
      return user->isView() ? feedsFusibleOp(user) : user->spelled && !user->product;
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
    bool moves = moved.contains(root);
    for (Node *member : members) {
      auto outside = llvm::filter_to_vector(
          member->users, [&](Node *user) { return !members.contains(user) && !isSplitUp(user); });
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
        else if (!members.contains(operand) &&
                 !(kernel.nodes.contains(operand) && products.front()->product.getNarrow()))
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
    if (!pays || (moves && kernel.roots.size() > 1))
      return std::nullopt;
    kernel.sections = {
        {kernel.roots.size(), shapeOf(moves ? root->stored() : products.front()->result())}};
    if (moves)
      inlineSmallInputs(dataflow, kernel);
    if (!root->product &&
        (!CostModel::fitsOneLaunch(kernel) || (moves && !repeatsNoWork(dataflow.function, kernel))))
      return std::nullopt;
    return kernel;
  }

  Dataflow &dataflow;
  CostModel costs;
  DenseMap<Node *, const Group *> alone;
  /// For a product, and for what could follow it in its kernel: the first product that has its
  /// activations and its shape.
  DenseMap<Node *, Node *> loopOf;
  /// Those of them whose elements do not each follow from the same element of the products.
  DenseSet<Node *> moved;
  /// The nodes that a kernel has.
  DenseSet<Node *> claimed;
};

} // namespace

std::vector<Group> addEpilogues(Dataflow &dataflow, ArrayRef<Group> products,
                                const DenseSet<Node *> &prologues) {
  return EpilogueFinder(dataflow, products, prologues).run();
}

} // namespace fly::graph
