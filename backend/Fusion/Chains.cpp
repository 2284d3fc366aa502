#include "Fusion/Chains.h"

#include "Fusion/Selection.h"

#include "llvm/ADT/IntEqClasses.h"

namespace fly::graph {

Chains::Chains(Dataflow &dataflow)
    : dataflow(dataflow), costs(dataflow), taken(selectNodes(dataflow, /*takesAll=*/false)),
      chainOf(dataflow.size()) {
  auto nodes = llvm::filter_to_vector(dataflow.all(), [&](Node *node) { return isTaken(node); });
  llvm::IntEqClasses classes(dataflow.size());
  for (const Node *node : nodes)
    for (const Node *operand : node->operands)
      if (isTaken(operand))
        classes.join(node->position, operand->position);
  for (const Node *node : nodes) {
    // The leader is the first node of its class.
    size_t first = classes.findLeader(node->position);
    size_t own = chainOf[node->position] = first == node->position ? all.size() : chainOf[first];
    Chain &chain = own == all.size() ? all.emplace_back() : all[own];
    chain.nodes.push_back(node);
    chain.largest = std::max(chain.largest, workOf(node));
  }
}

double Chains::workOf(const Node *node) const {
  double most = costs.elementsOf(node->result());
  if (!node->has<IndexOp, GatherOp, SliceOp>())
    for (Value tensor : node->tensors)
      most = std::max(most, costs.elementsOf(tensor));
  return most;
}

bool Chains::fuses(const Node *node, ArrayRef<Node *> beyond) const {
  if (auto opaque = dyn_cast<OpaqueOp>(node->op))
    return opaque.getFusible();
  if (isTaken(node) || !node->spelled || node->product || node->isGenerator())
    return false;
  return !node->isView() ||
         llvm::any_of(beyond, [&](const Node *each) { return !each->isView() && fuses(each, {}); });
}

bool anyOp(const Node *node, function_ref<bool(Operation *)> test) {
  return node->spelled && llvm::any_of(NodeOp(node->spelled).getBody()->without_terminator(),
                                       [&](Operation &op) { return test(&op); });
}

bool applies(const Node *node, std::initializer_list<Function> functions) {
  return anyOp(node, [&](Operation *op) {
    auto elementwise = dyn_cast<ElementwiseOp>(op);
    return elementwise && llvm::is_contained(functions, elementwise.getFunction());
  });
}

} // namespace fly::graph
