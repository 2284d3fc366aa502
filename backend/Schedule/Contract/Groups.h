// Products of one column each, whose weights an index picks from a few: a mixture of experts. A
// first launch sorts the batches into panels that share an index, and the rest treats those as
// columns.
//
// Its table has the batch in each slot of each panel, and then the number of panels in use. With
// panels of 2 and the indices 5 1 5 5, where a 4 fills a slot that has no batch:
//
//   1 4 | 0 2 | 3 4 | ... | 3
//
// Panels that are not in use hold anything.
// The order within a group is open. No result depends on it, as every column is summed alike.
#pragma once

#include "Schedule/ScheduledKernel.h"

namespace fly {

/// The index through which alone a contract's weights depend on its batch.
struct GroupKey {
  /// None unless there is one, with a constant bound that shared memory has room for.
  static std::optional<GroupKey> of(ScheduledKernel &kernel, ContractOp op);

  CheckIndexOp index;
  int64_t groups;
};

/// Whatever the indices are, the batches fill no more than their number and this, over the panel.
inline int64_t mostEmptySlots(int64_t groups, int64_t panel) { return groups * (panel - 1); }
/// If each batch takes any group with the same chance.
double expectedPanels(int64_t batches, int64_t groups, int64_t panel);

class Groups {
public:
  Groups(ScheduledKernel &kernel, ContractOp op);

  /// The launch that writes the table.
  void scheduleSort();

  int64_t count() const { return key.groups; }
  Value panelsInUse() const;
  /// The number of batches if the slot has none.
  IndexExpr batchIn(const IndexExpr &slot) const;
  /// One whose weights are the panel's. That must be in use.
  IndexExpr leaderOf(const IndexExpr &ofPanel) const;

  ScheduledKernel &kernel;
  const int64_t panel;
  const IndexExpr batches;
  /// The most that can be in use.
  IndexExpr panels;

private:
  Value read(const IndexExpr &slot) const;
  void write(Value word, Value slot) const;
  void forEachBelow(const IndexExpr &count, function_ref<void(const IndexExpr &)> body) const;
  void countEach(int64_t counters, function_ref<Value(Value group)> isWanted,
                 function_ref<void(const IndexExpr &batch, Value earlier)> use);
  void emptyRestOfPanel(const IndexExpr &group, const IndexExpr &inPanel, int64_t cursors) const;
  void placeGroup(const IndexExpr &group, int64_t cursors) const;

  ContractOp op;
  GroupKey key;
  Value table, thread;
};

} // namespace fly
