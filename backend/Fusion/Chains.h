// A chain is the taken nodes that read one another. Either we compute it or the framework does.
#pragma once

#include "Fusion/CostModel.h"

namespace fly::graph {

struct Chain {
  /// A tensor with this many times fewer elements than the largest costs nothing to store.
  static constexpr double kNegligible = 64;
  /// Up to this many elements, a chain takes about as long as its launches.
  static constexpr double kSmall = 1 << 14;

  bool isSmall() const { return largest <= kSmall; }
  bool isNegligible(double elements) const { return elements * kNegligible <= largest; }

  /// In the function's order.
  SmallVector<const Node *> nodes;
  /// The elements of its largest tensor.
  double largest = 0;
};

class Chains {
public:
  explicit Chains(Dataflow &dataflow);

  bool isTaken(const Node *node) const { return taken[node->position]; }
  const Chain &around(const Node *node) const { return all[chainOf[node->position]]; }

  /// The elements of the largest tensor that a node reads or makes. A table is read only in part.
  double workOf(const Node *node) const;

  /// Whether the framework computes an operand of ours, or a user, in a kernel that would take in
  /// the work around it.
  bool frameworkFusesOperand(const Node *node) const { return fuses(node, node->operands); }
  bool frameworkFusesUser(const Node *node) const { return fuses(node, node->users); }

  Dataflow &dataflow;
  CostModel costs;
  std::vector<Chain> all;

private:
  bool fuses(const Node *node, ArrayRef<Node *> beyond) const;

  std::vector<bool> taken;
  std::vector<size_t> chainOf;
};

bool anyOp(const Node *node, function_ref<bool(Operation *)> test);
bool applies(const Node *node, std::initializer_list<Function> functions);
/// Whether it holds integers or packed floats.
inline bool isCode(Value tensor) { return !isPlainFloat(tensor) && !dtypeOf(tensor).isBool(); }
inline bool isOnGpu(const Node *node) { return layoutOf(node->result()).getDevice() != "cpu"; }

/// The taken nodes whose results the framework would not give as we promise to (Promises.cpp).
SmallVector<const Node *> findPromises(const Chains &chains);

/// Whether a chain takes less time in our kernels, or too little to matter (ChainCosts.cpp).
bool isWorthTaking(const Chains &chains, const Chain &chain);

} // namespace fly::graph
