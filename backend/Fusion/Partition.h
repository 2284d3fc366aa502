// Divides the taken nodes of a function into kernels.
//
// An edge between two taken nodes is inlined unless it is cut, and then it goes through memory. A
// node's stage counts the tensors that must be stored on the way to it, so the roots of one stage
// never wait for one another and can share a kernel.
#pragma once

#include "Fusion/CostModel.h"

namespace fly::graph {

class Partition {
public:
  Partition(Dataflow &dataflow, bool takesAll);

  bool isTaken(const Node *node) const { return taken[node->position]; }

  /// What a kernel would compute and read on the way to a tensor. The group has no root.
  Group groupOf(Value tensor) const;

  /// The kernels that store all that the rest of the function reads.
  std::vector<Group> kernels() const;

private:
  struct State {
    /// The operands that a kernel computes along with the node.
    SmallVector<Node *, 2> inlined;
    int64_t stage = 0;
    bool isRoot = false;
  };

  State &of(const Node *node) { return states[node->position]; }
  const State &of(const Node *node) const { return states[node->position]; }
  bool inlines(const Node *node, const Node *operand) const;
  std::pair<int64_t, bool> stageOf(const Node *node) const;

  void cutDevicesAndReductions();
  std::vector<size_t> cutRepeatedWork();
  void cutLargeKernels(ArrayRef<size_t> evaluations);
  void countStages();
  bool canStore(const Node *node) const;
  void findRoots();
  bool canShare(const Group &kernel, const Group &other) const;

  Dataflow &dataflow;
  std::vector<bool> taken;
  std::vector<State> states;
};

} // namespace fly::graph
