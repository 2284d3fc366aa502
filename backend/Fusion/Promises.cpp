// Finds the work that only our kernels do as docs/semantics.md says, whatever it costs.
#include "Fusion/Chains.h"
#include "Import/Exactness.h"

namespace fly::graph {
namespace {

bool changesDType(Operation *op) {
  auto convert = dyn_cast<ConvertOp>(op);
  return convert && isTensor(convert.getSource()) &&
         dtypeOf(convert.getSource()) != dtypeOf(convert);
}

/// A byte's value fits any 16-bit float.
bool mayRound(Operation *op) { return changesDType(op) && dtypeOf(op->getOperand(0)).bytes > 1; }

bool onlyMoves(const Node *node) {
  return !node->has<ElementwiseOp, ReduceOp>() && !anyOp(node, changesDType);
}

/// On a GPU, a division by a Python number is a multiplication.
bool dividesByTensor(Operation *op) {
  auto elementwise = dyn_cast<ElementwiseOp>(op);
  return elementwise && isTensor(op->getOperands().back()) &&
         llvm::is_contained({Function::div_, Function::reciprocal_}, elementwise.getFunction());
}

class PromiseFinder {
public:
  explicit PromiseFinder(const Chains &chains) : chains(chains), states(chains.dataflow.size()) {}

  SmallVector<const Node *> run() {
    for (const Node *node : chains.dataflow.all())
      lookBack(node);
    SmallVector<const Node *> promises;
    for (const Node *node : llvm::reverse(chains.dataflow.all())) {
      if (!chains.isTaken(node))
        continue;
      lookAhead(node);
      if (node->isOpened() || anyOp(node, [](Operation *op) { return !isOrdinary(op); }) ||
          readsNarrowCount(node) || roundsOtherwise(node))
        promises.push_back(node);
    }
    return promises;
  }

private:
  /// A rounding matters only on a path that has no approximate op, nor any of the framework's.
  struct State {
    /// Whether such an op leads to the node.
    bool isInexact = false;
    /// Whether a path without one leads on to a stored result; and whether such a path computes.
    bool isSeen = false, isComputedOn = false;
    /// Whether it is made from no data.
    bool isGenerated = false;
  };

  State &of(const Node *node) { return states[node->position]; }

  void lookBack(const Node *node) {
    auto isInexact = [&](const Node *each) { return of(each).isInexact; };
    of(node).isInexact = chains.isTaken(node)
                             ? anyOp(node, isApproximate) || llvm::any_of(node->operands, isInexact)
                             : chains.frameworkFusesOperand(node);
    of(node).isGenerated = node->spelled && llvm::all_of(node->operands, [&](const Node *each) {
                             return of(each).isGenerated;
                           });
  }

  void lookAhead(const Node *node) {
    for (const Node *user : node->users) {
      if (!chains.isTaken(user)) {
        of(node).isSeen |= !chains.frameworkFusesUser(user);
      } else if (of(user).isSeen && !of(user).isInexact) {
        of(node).isSeen = true;
        of(node).isComputedOn |= !onlyMoves(user) || of(user).isComputedOn;
      }
    }
  }

  /// Inductor works an `arange` out as an index, which does not wrap.
  bool readsNarrowCount(const Node *node) {
    return llvm::any_of(node->tensors, [&](Value tensor) {
      const Node *operand = chains.dataflow.producerOf(tensor);
      return isCode(tensor) && dtypeOf(tensor).bytes < 4 && of(operand).isGenerated &&
             !(operand->operands.empty() && operand->hasOnly<NumberOp, ConvertOp, EmptyOp>());
    });
  }

  /// Inductor skips the rounding of a 16-bit float that stays in its kernel. On a GPU it also
  /// divides approximately, and fuses a multiplication with an addition.
  bool roundsOtherwise(const Node *node) {
    using enum Function;
    if (!isPlainFloat(node->result()) || of(node).isInexact || !of(node).isSeen)
      return false;
    if (dtypeOf(node->result()).isHalf() && of(node).isComputedOn &&
        (applies(node, {add_, sub_, mul_, div_, reciprocal_}) || anyOp(node, mayRound)))
      return true;
    auto mayAdd = [&](const Node *user) {
      return chains.isTaken(user) && (onlyMoves(user) || applies(user, {add_, sub_, neg_}));
    };
    return isOnGpu(node) &&
           (anyOp(node, dividesByTensor) || (applies(node, {mul_, div_}) && of(node).isComputedOn &&
                                             llvm::any_of(node->users, mayAdd)));
  }

  const Chains &chains;
  std::vector<State> states;
};

} // namespace

SmallVector<const Node *> findPromises(const Chains &chains) { return PromiseFinder(chains).run(); }

} // namespace fly::graph
