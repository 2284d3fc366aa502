#include "Fusion/Quantisers.h"

#include "Fusion/Chains.h"
#include "Fusion/Products.h"
#include "Fusion/SmallInputs.h"
#include "Fusion/Trial.h"
#include "Import/Exactness.h"

namespace fly::graph {
namespace {

constexpr size_t kMaxQuantiserNodes = 96;

bool canQuantise(const Node *node) {
  return node->hasOnly<NumberOp, ConstantOp, ElementwiseOp, ConvertOp, ReshapeOp, PermuteOp,
                       ReduceOp, BitcastOp, IndexOp>();
}

/// The nearest nodes on the way to `last` that `belongs` accepts, in the function's order.
SmallVector<Node *> nodesBehind(Node *last, function_ref<bool(Node *)> belongs) {
  Group behind;
  if (belongs(last))
    behind.nodes.insert(last);
  for (size_t next = 0; next < behind.nodes.size() && next < kMaxQuantiserNodes; ++next)
    behind.nodes.insert_range(llvm::make_filter_range(behind.nodes[next]->operands, belongs));
  return behind.sortedNodes();
}

/// Null unless an integer tensor only views or widens one of bytes.
const DType *byteBehind(Value tensor) {
  while (dtypeOf(tensor).isIntegral() && !dtypeOf(tensor).isByte()) {
    auto node = tensor.getDefiningOp<NodeOp>();
    Operation *op = (node ? node.getYielded().front() : tensor).getDefiningOp();
    if (!isa<ReshapeOp, PermuteOp, SliceOp, ConvertOp>(op) || !isTensor(op->getOperand(0)) ||
        (!dtypeOf(tensor).isSigned() && dtypeOf(op->getOperand(0)).isSigned()))
      return nullptr;
    tensor = op->getOperand(0);
  }
  return dtypeOf(tensor).isByte() ? &dtypeOf(tensor) : nullptr;
}

bool areAlike(NodeOp node, NodeOp other) {
  return node.getType() == other.getType() && node.getLayout() == other.getLayout() &&
         node.getPhase() == other.getPhase() && node.getOpened() == other.getOpened() &&
         OperationEquivalence::isRegionEquivalentTo(&node.getBodyRegion(), &other.getBodyRegion(),
                                                    OperationEquivalence::IgnoreLocations);
}

class QuantiserFinder {
public:
  QuantiserFinder(Dataflow &dataflow, ArrayRef<Group *> kernels)
      : dataflow(dataflow), costs(dataflow) {
    for (Group *kernel : kernels) {
      Node *root = kernel->roots.front();
      roots.insert(root);
      ArrayRef<AffineExpr> shape = shapeOf(root->product);
      columns = std::max(columns, dataflow.exampleOf(root->product.getBatch()) *
                                      (shape.size() == 3 ? dataflow.exampleOf(shape.front()) : 1));
    }
    findFollowers();
    findEnclosed();
  }

  /// The nodes that it has added.
  SmallVector<Node *> addTo(Group &kernel) {
    // A scale for the whole tensor is left to a kernel of its own.
    for (bool reduces : {true, false}) {
      SmallVector<Node *> quantiser = quantiserOf(kernel.roots.front(), reduces);
      Group larger = kernel;
      for (Node *node : quantiser)
        larger.inlineNode(node, dataflow);
      if (CostModel::fitsOneLaunch(larger) && repeatsNoWork(dataflow.function, larger)) {
        kernel = std::move(larger);
        return quantiser;
      }
    }
    return {};
  }

private:
  bool isStatistic(Value tensor) const {
    return costs.elementsOf(tensor) <= static_cast<double>(columns);
  }

  /// A value for each channel is not, beside activations of several rows.
  bool isLarge(Value tensor) const {
    return !isStatistic(tensor) && (columns == 1 || !isSmall(tensor)) &&
           !dataflow.producerOf(tensor)->isGenerator();
  }

  /// What is better off in the epilogue of the product before it.
  void findFollowers() {
    for (Node *node : dataflow.all()) {
      auto leadsOnlyHere = [&](Node *operand) {
        return followers.contains(operand) && operand->users.size() == 1 &&
               dtypeOf(operand->result()).bytes >= dtypeOf(node->result()).bytes;
      };
      if (node->product ||
          (node->isPointwiseOrMove() && llvm::any_of(node->operands, leadsOnlyHere)))
        followers.insert(node);
    }
  }

  /// The nodes that lead nowhere but to the activations; or for a statistic, there among others.
  void findEnclosed() {
    for (Node *node : llvm::reverse(dataflow.all())) {
      if (!canQuantise(node) || followers.contains(node))
        continue;
      auto isInside = [&](Node *user) {
        bool reads =
            roots.contains(user) ? activationsOf(user) == node->result() : enclosed.contains(user);
        return reads && inOnePass(node, user);
      };
      bool hasOthers = llvm::any_of(
          node->users, [&](Node *user) { return !isInside(user) && !isSplitUp(user); });
      if (llvm::any_of(node->users, isInside) &&
          (!hasOthers || isStatistic(node->result()) || node->isGenerator()))
        enclosed.insert(node);
    }
  }

  SmallVector<Node *> quantiserOf(Node *root, bool reduces) {
    Node *last = dataflow.producerOf(activationsOf(root));
    DenseSet<Node *> reduced;
    for (Node *node : nodesBehind(last, [&](Node *each) { return enclosed.contains(each); }))
      if (node->has<ReduceOp>() ||
          llvm::any_of(node->operands, [&](Node *each) { return reduced.contains(each); }))
        reduced.insert(node);

    // Before the reductions, each op runs again for each of them.
    SmallVector<Node *> nodes = nodesBehind(last, [&](Node *node) {
      if (reduced.contains(node) && reduces)
        return true;
      return enclosed.contains(node) && !node->has<ReduceOp>() &&
             !(isStatistic(node->result()) && reduced.contains(node)) &&
             !anyOp(node, isApproximate) &&
             llvm::count_if(node->tensors, [&](Value each) { return isLarge(each); }) <= 1;
    });
    return withScales(nodes, root);
  }

  /// Adds what is made of the statistics and of values for each channel, for the epilogue's sake.
  SmallVector<Node *> withScales(ArrayRef<Node *> quantiser, Node *root) const {
    llvm::SetVector<Node *> nodes(quantiser.begin(), quantiser.end()), scales;
    for (Node *node : quantiser)
      if (isStatistic(node->result()) && !node->isGenerator())
        scales.insert(node);
    for (size_t next = 0; next < scales.size() && next < kMaxQuantiserNodes; ++next)
      for (Node *user : scales[next]->users)
        if (user->hasOnly<NumberOp, ElementwiseOp, ConvertOp, ReshapeOp, PermuteOp>() &&
            inOnePass(user, root) &&
            llvm::all_of(user->tensors,
                         [&](Value each) {
                           Node *operand = dataflow.producerOf(each);
                           return scales.contains(operand) ||
                                  (isSmall(each) && operand->viewsInput());
                         }) &&
            !nodes.contains(user))
          scales.insert(user);
    nodes.insert_range(scales);
    return nodes.takeVector();
  }

  Dataflow &dataflow;
  CostModel costs;
  DenseSet<Node *> roots, followers, enclosed;
  /// The most rows of activations that a product has.
  int64_t columns = 1;
};

} // namespace

void narrowWidenedProducts(FuncOp function) {
  function.walk([](ProductOp product) {
    const DType *left = byteBehind(product.getLhs()), *right = byteBehind(product.getRhs());
    if (product.getNarrow() || dtypeOf(product) != DType::named("int32") || !left || !right)
      return;
    ImplicitLocOpBuilder b(product.getLoc(), product);
    for (auto [operand, dtype] : llvm::zip(product->getOpOperands(), std::array{left, right}))
      operand.set(ConvertOp::create(b, typeOf(operand.get()).with(*dtype), operand.get()));
    product.setNarrow(true);
  });
}

void mergeQuantisers(FuncOp function) {
  Dataflow dataflow(function);
  Group quantisers;
  for (Node *node : dataflow.all())
    if (node->product && node->product.getNarrow())
      quantisers.nodes.insert_range(
          nodesBehind(dataflow.producerOf(sourceOfOperand(node->product, 0)), canQuantise));

  // By the first tensor that they read, once that has been merged.
  DenseMap<Value, SmallVector<Node *, 2>> earlier;
  for (Node *node : quantisers.sortedNodes()) {
    SmallVector<Value> read = valuesReadBy(node->op);
    auto &others = earlier[read.empty() ? Value() : read.front()];
    auto *same = llvm::find_if(others, [&](Node *other) {
      return other->inBackward == node->inBackward && areAlike(node->spelled, other->spelled);
    });
    if (same == others.end())
      others.push_back(node);
    else
      node->result().replaceUsesWithIf((*same)->result(), [](OpOperand &use) {
        return isa<NodeOp>(use.getOwner()->getParentOp());
      });
  }
  if (!quantisers.nodes.empty())
    tidy(function);
}

bool isQuantised(const Dataflow &dataflow, Value tensor) {
  return llvm::any_of(nodesBehind(dataflow.producerOf(tensor), canQuantise), [](Node *node) {
    return isCode(node->result()) && llvm::any_of(node->tensors, isPlainFloat);
  });
}

DenseSet<Node *> addQuantisers(Dataflow &dataflow, MutableArrayRef<Group> products) {
  auto narrow = llvm::filter_to_vector(llvm::make_pointer_range(products), [](Group *kernel) {
    return kernel->roots.front()->product.getNarrow();
  });
  DenseSet<Node *> taken;
  if (narrow.empty())
    return taken;
  QuantiserFinder finder(dataflow, narrow);
  for (Group *kernel : narrow)
    taken.insert_range(finder.addTo(*kernel));
  return taken;
}

} // namespace fly::graph
