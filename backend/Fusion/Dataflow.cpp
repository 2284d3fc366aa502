#include "Fusion/Dataflow.h"

#include "Analysis/ValueFacts.h"
#include "Import/Sizes.h"

namespace fly::graph {
namespace {

bool mustRun(Operation *op) {
  auto opaque = dyn_cast<OpaqueOp>(op);
  return isa<YieldOp>(op) || (opaque && opaque.getImpure());
}

llvm::SetVector<Value> capturesOf(NodeOp node) {
  llvm::SetVector<Value> captures;
  for (Operation &inner : *node.getBody())
    for (Value operand : inner.getOperands())
      if (operand.getParentBlock() != node.getBody())
        captures.insert(operand);
  return captures;
}

} // namespace

bool Node::isImpure() const { return mustRun(op); }

bool Node::viewsInput() const {
  if (isView() && operands.size() == 1)
    return operands.front()->viewsInput();
  auto opaque = dyn_cast<OpaqueOp>(op);
  return opaque && opaque.getInput();
}

bool Node::isGenerator() const {
  // A constant that was worked out from other tensors still takes those.
  return spelled && tensors.empty() &&
         llvm::none_of(inputs, [](const Node *input) { return input->spelled; });
}

bool Node::hasTranscendental() const {
  return spelled && llvm::any_of(NodeOp(spelled).getOps<ElementwiseOp>(),
                                 [](ElementwiseOp op) { return op.isTranscendental(); });
}

void Group::absorb(const Group &other) {
  roots.append(other.roots);
  sections.append(other.sections);
  nodes.insert_range(other.nodes);
  inputs.insert_range(other.inputs);
}

void Group::inlineNode(Node *node, const Dataflow &dataflow) {
  nodes.insert(node);
  inputs.remove(node->result());
  for (Value tensor : node->tensors)
    if (!nodes.contains(dataflow.producerOf(tensor)))
      inputs.insert(tensor);
}

SmallVector<Node *> Group::sortedNodes() const {
  SmallVector<Node *> sorted(nodes.getArrayRef());
  llvm::sort(sorted, [](const Node *a, const Node *b) { return a->position < b->position; });
  return sorted;
}

size_t Group::countArguments() const {
  llvm::SmallDenseSet<Value> integers;
  for (const Node *node : nodes)
    integers.insert_range(node->integers);
  return inputs.size() + integers.size();
}

Dataflow::Dataflow(FuncOp function)
    : function(function), nodes(function.getBody()->getOperations().size()) {
  for (auto [id, example] : llvm::enumerate(*function.getExamples())) {
    symbols.push_back(IndexExpr::variable(id, ValueFacts::symbolRange(/*wide=*/true)));
    examples.push_back(example);
  }
  auto producersOf = [&](auto &&values) {
    llvm::SmallSetVector<Node *, 2> producers;
    for (Value value : values)
      producers.insert(producerOf(value));
    return producers.takeVector();
  };
  for (auto [position, op, node] : llvm::enumerate(*function.getBody(), nodes)) {
    node.op = &op;
    node.position = position;
    node.spelled = dyn_cast<NodeOp>(op);
    byOp[&op] = &node;
    node.inputs = producersOf(valuesReadBy(&op));
    if (node.spelled) {
      for (Value value : capturesOf(node.spelled))
        (isTensor(value) ? node.tensors : node.integers).push_back(value);
      for (ProductOp product : node.spelled.getOps<ProductOp>())
        node.product = product;
    }
    node.operands = node.spelled ? producersOf(node.tensors) : node.inputs;
    auto opaque = dyn_cast<OpaqueOp>(op);
    node.inBackward =
        (opaque && opaque.getGradient()) ||
        llvm::any_of(node.operands, [](const Node *each) { return each->inBackward; }) ||
        llvm::any_of(node.integers, [&](Value each) { return producerOf(each)->inBackward; });
    for (Node *input : node.inputs)
      input->users.push_back(&node);
  }
}

IndexExpr Dataflow::countOf(Value tensor) {
  auto [entry, isNew] = counts.try_emplace(tensor.getType());
  if (isNew)
    entry->second = product(indicesOf(shapeOf(tensor), symbols));
  return entry->second;
}

int64_t Dataflow::exampleOf(AffineExpr size) { return indexOf(size, examples).getConstant(); }

LayoutAttr layoutOf(Value tensor) {
  return llvm::TypeSwitch<Operation *, LayoutAttr>(tensor.getDefiningOp())
      .Case<NodeOp, OpaqueOp, CallOp>([](auto op) { return op.getLayoutAttr(); })
      .Case([&](LaunchOp op) {
        return cast<LayoutAttr>(op.getLayouts()[cast<OpResult>(tensor).getResultNumber()]);
      });
}

bool isSplitUp(const Node *node) {
  return isa<OpaqueOp>(node->op) && isa<NoneType>(node->result().getType()) && !node->isImpure() &&
         llvm::all_of(node->users, [](const Node *user) { return user->spelled; });
}

SmallVector<Value> valuesReadBy(Operation *op) {
  auto node = dyn_cast<NodeOp>(op);
  llvm::SetVector<Value> values = node ? capturesOf(node) : llvm::SetVector<Value>();
  values.insert_range(op->getOperands());
  return {values.begin(), values.end()};
}

void refuse(NodeOp node, const Twine &reason) {
  OpBuilder b(node);
  auto opaque = OpaqueOp::create(b, node.getLoc(), node.getType(), node.getId(), valuesReadBy(node),
                                 node.getLayout());
  opaque.setFusible(node.getOps<ProductOp>().empty());
  opaque.setReasonAttr(b.getStringAttr(reason));
  node->replaceAllUsesWith(opaque);
  node.erase();
}

void tidy(FuncOp function) {
  Block *body = function.getBody();
  SmallVector<Operation *> ops(llvm::make_pointer_range(*body));
  DenseSet<Operation *> live, entered, placed;
  auto pushInputs = [](Operation *op, SmallVector<Operation *> &stack) {
    SmallVector<Value> values = valuesReadBy(op);
    for (Value value : llvm::reverse(values))
      if (Operation *input = value.getDefiningOp())
        stack.push_back(input);
  };
  SmallVector<Operation *> stack(llvm::make_filter_range(ops, mustRun));
  while (!stack.empty())
    if (Operation *op = stack.pop_back_val(); live.insert(op).second)
      pushInputs(op, stack);
  for (Operation *op : ops)
    if (!live.contains(op))
      op->dropAllReferences();
  // Depth first: an op is placed when it comes to the top for the second time.
  for (Operation *first : ops) {
    if (!live.contains(first)) {
      first->erase();
      continue;
    }
    for (stack = {first}; !stack.empty();) {
      if (entered.insert(stack.back()).second)
        pushInputs(stack.back(), stack);
      else if (Operation *op = stack.pop_back_val(); placed.insert(op).second)
        op->moveBefore(body, body->end());
    }
  }
}

} // namespace fly::graph
