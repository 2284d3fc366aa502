// Leaves ordinary work to the framework's compiler.
//
// We keep a chain if it is faster in our kernels, or if only they give its results as promised. A
// chain is cut only at a small tensor, as the tensor at a cut goes through memory.
#include "Fusion/Chains.h"
#include "Fusion/Passes.h"

namespace fly::graph {
namespace {

/// Whether a node's result may go through memory, so that `other` can be the framework's. That is
/// worth a launch only if `other` has much to do.
bool canCut(const Chains &chains, const Node *node, const Node *other) {
  const Chain &chain = chains.around(node);
  return !chain.isSmall() && chain.isNegligible(chains.costs.elementsOf(node->result())) &&
         !chain.isNegligible(chains.workOf(other));
}

llvm::SetVector<const Node *> findKept(const Chains &chains) {
  llvm::SetVector<const Node *> kept;
  kept.insert_range(findPromises(chains));
  for (const Chain &chain : chains.all)
    if (isWorthTaking(chains, chain))
      kept.insert_range(chain.nodes);
  for (size_t next = 0; next < kept.size(); ++next) {
    const Node *node = kept[next];
    for (const Node *operand : node->operands)
      if (chains.isTaken(operand) && !canCut(chains, operand, operand))
        kept.insert(operand);
    // A generator is free to compute in each compiler.
    for (const Node *user : node->users)
      if (chains.isTaken(user) && !node->operands.empty() && !canCut(chains, node, user))
        kept.insert(user);
  }
  return kept;
}

} // namespace

LogicalResult standAside(FuncOp function) {
  if (function.getTakesAll() || function.getStrict())
    return success();
  Dataflow dataflow(function);
  Chains chains(dataflow);
  llvm::SetVector<const Node *> kept = findKept(chains);
  for (const Node *node : dataflow.all())
    if (chains.isTaken(node) && !kept.contains(node))
      refuse(node->spelled, "Inductor computes its chain as well");
  return success();
}

} // namespace fly::graph
