#pragma once

#include "Analysis/IndexExpr.h"
#include "Dialect/Graph.h"

#include "llvm/ADT/SetVector.h"

namespace fly::graph {

class Dataflow;

/// An op of a function, and its neighbours.
struct Node {
  Operation *op = nullptr;
  size_t position = 0;
  /// Null unless the op is a `graph.node`.
  NodeOp spelled;
  ProductOp product;

  /// The tensors and the run-time integers that the result is computed from, each once.
  SmallVector<Value, 2> tensors, integers;
  /// Where those come from. For an op that is not spelled, these are all its inputs.
  SmallVector<Node *, 2> operands;
  /// All that the framework's own op takes, and all that take it.
  SmallVector<Node *, 2> inputs, users;

  /// Whether it depends on a gradient, which the forward pass lacks.
  bool inBackward = false;

  Value result() const { return op->getResult(0); }
  bool isOpened() const { return spelled && NodeOp(spelled).getOpened(); }
  bool isView() const { return spelled && NodeOp(spelled).getView(); }
  bool isImpure() const;
  /// Whether it is an argument of the graph, or a view of one.
  bool viewsInput() const;
  /// Whether it is made from no tensor, as `full` and `arange` are.
  bool isGenerator() const;
  bool hasTranscendental() const;

  template <typename... Ops>
  bool has() const {
    return spelled && llvm::any_of(op->getRegion(0).front(), llvm::IsaPred<Ops...>);
  }
  template <typename... Ops>
  bool hasOnly() const {
    return spelled && llvm::all_of(op->getRegion(0).front(), llvm::IsaPred<YieldOp, Ops...>);
  }
  /// Whether it only moves elements, or works on each by itself.
  bool isPointwiseOrMove() const {
    return hasOnly<NumberOp, ElementwiseOp, ConvertOp, ReshapeOp, PermuteOp, SliceOp, FlipOp,
                   CatOp>();
  }
  /// What a kernel stores for it: less than its result, if that is a `graph.put`.
  Value stored() const { return storedFor(NodeOp(spelled).getYielded().front()); }
  /// Whether nothing but a kernel of ours can compute it.
  bool needsKernel() const { return isOpened() && !hasOnly<ReshapeOp>(); }
};

/// The nodes of one kernel, which stores its roots and recomputes what lies before them.
struct Group {
  /// Some roots that one loop stores, in this shape.
  struct Section {
    size_t roots;
    ArrayRef<AffineExpr> shape;
  };

  SmallVector<Node *, 1> roots;
  /// They take the roots in order. With none, all the roots are stored in the first one's shape.
  SmallVector<Section, 1> sections;
  llvm::SetVector<Node *> nodes;
  llvm::SetVector<Value> inputs;

  void absorb(const Group &other);
  /// Has the kernel compute a node that it reads, or will.
  void inlineNode(Node *node, const Dataflow &dataflow);
  /// In the function's order.
  SmallVector<Node *> sortedNodes() const;
  /// The tensors and integers that its kernel takes.
  size_t countArguments() const;
};

/// A snapshot of a function: what reads what. Editing the function outdates it.
class Dataflow {
public:
  explicit Dataflow(FuncOp function);

  auto all() { return llvm::make_pointer_range(nodes); }
  size_t size() const { return nodes.size(); }
  /// Null for a value inside a node.
  Node *producerOf(Value value) const { return byOp.lookup(value.getDefiningOp()); }

  /// The number of elements, in a form that can be compared.
  IndexExpr countOf(Value tensor);
  /// The value of a size when the function was traced.
  int64_t exampleOf(AffineExpr size);

  FuncOp function;

private:
  std::vector<Node> nodes;
  DenseMap<Operation *, Node *> byOp;
  Indices symbols, examples;
  DenseMap<Type, IndexExpr> counts;
};

/// Of a tensor that an op of a function gives.
LayoutAttr layoutOf(Value tensor);

inline bool onOneDevice(const Node *node, const Node *other) {
  return layoutOf(node->result()).getDevice() == layoutOf(other->result()).getDevice();
}

/// Whether two spelled nodes can be computed at one time and place.
inline bool inOnePass(Node *node, Node *other) {
  return node->inBackward == other->inBackward &&
         node->spelled.getPhase() == other->spelled.getPhase() && onOneDevice(node, other);
}

/// Whether it is an op with several results, each of which is spelled without it. It runs only if
/// the framework computes one of those, and they read all that it does.
bool isSplitUp(const Node *node);

/// The values from outside that an op reads, in its body too, each once.
SmallVector<Value> valuesReadBy(Operation *op);

/// Leaves a node to the framework.
void refuse(NodeOp node, const Twine &reason);

/// Erases what nothing needs, and moves each op's inputs before it.
void tidy(FuncOp function);

} // namespace fly::graph
