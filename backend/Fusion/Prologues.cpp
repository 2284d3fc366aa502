#include "Fusion/Prologues.h"

#include "Fusion/CostModel.h"
#include "Fusion/Products.h"
#include "Fusion/SmallInputs.h"
#include "Fusion/Trial.h"

namespace fly::graph {
namespace {

constexpr size_t kMaxPrologueNodes = 64;

/// The nodes that lead nowhere but to the activations of these products.
DenseSet<Node *> findEnclosed(Dataflow &dataflow, ArrayRef<Group *> products) {
  DenseSet<Node *> roots, enclosed;
  for (Group *kernel : products)
    roots.insert(kernel->roots.front());
  for (Node *node : llvm::reverse(dataflow.all())) {
    auto staysInside = [&](Node *user) {
      bool reads =
          roots.contains(user) ? activationsOf(user) == node->result() : enclosed.contains(user);
      return (reads && inOnePass(node, user)) || isSplitUp(user);
    };
    if (node->hasOnly<NumberOp, ElementwiseOp, ConvertOp, ReshapeOp, PermuteOp, ReduceOp>() &&
        llvm::all_of(node->users, staysInside))
      enclosed.insert(node);
  }
  return enclosed;
}

/// The reductions behind the activations and all that follows them; and before them, what is worked
/// out from one tensor alone. A sum of two is better off in the epilogue before.
SmallVector<Node *> prologueOf(Node *activations, const DenseSet<Node *> &enclosed) {
  llvm::SetVector<Node *> behind;
  if (enclosed.contains(activations))
    behind.insert(activations);
  for (size_t next = 0; next < behind.size() && behind.size() <= kMaxPrologueNodes; ++next)
    for (Node *operand : behind[next]->operands)
      if (enclosed.contains(operand))
        behind.insert(operand);
  Group sorted = {.nodes = behind};
  llvm::SetVector<Node *> taken;
  for (Node *node : sorted.sortedNodes())
    if (node->has<ReduceOp>() ||
        llvm::any_of(node->operands, [&](Node *each) { return taken.contains(each); }))
      taken.insert(node);
  for (size_t next = 0; next < taken.size(); ++next)
    for (Node *operand : taken[next]->operands)
      if (behind.contains(operand) && operand->tensors.size() <= 1)
        taken.insert(operand);
  return behind.size() > kMaxPrologueNodes ? SmallVector<Node *>() : llvm::to_vector(taken);
}

} // namespace

DenseSet<Node *> addPrologues(Dataflow &dataflow, MutableArrayRef<Group> products) {
  CostModel costs(dataflow);
  SmallVector<Group *> candidates;
  for (Group &kernel : products)
    if (ProductOp product = kernel.roots.front()->product;
        costs.hasFewColumns(product) && !product.getNarrow())
      candidates.push_back(&kernel);
  DenseSet<Node *> enclosed = findEnclosed(dataflow, candidates), taken;
  for (Group *kernel : candidates) {
    SmallVector<Node *> prologue =
        prologueOf(dataflow.producerOf(activationsOf(kernel->roots.front())), enclosed);
    if (prologue.empty())
      continue;
    Group larger = *kernel;
    for (Node *node : prologue)
      larger.inlineNode(node, dataflow);
    inlineSmallInputs(dataflow, larger);
    if (CostModel::fitsOneLaunch(larger) && repeatsNoWork(dataflow.function, larger)) {
      *kernel = std::move(larger);
      taken.insert_range(prologue);
    }
  }
  return taken;
}

} // namespace fly::graph
