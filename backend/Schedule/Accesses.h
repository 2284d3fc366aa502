#pragma once

#include "Schedule/ScheduledKernel.h"

namespace fly {

struct Access {
  IndexExpr offset;
  unsigned bytes;
  Operation *op;
};

/// How a region uses its indices.
struct Accesses {
  SmallVector<Access> loads, stores;
  /// Every index expression that something other than index arithmetic consumes: addresses,
  /// conditions, shift counts. The body depends on its indices through these alone.
  SmallVector<IndexExpr> forms;
  /// The variables that stand for the indices of nested reductions.
  SmallVector<int64_t> reduced;
};

/// Follows a region at the index `at`. Equal forms from two calls mean equal values.
Accesses findAccesses(ScheduledKernel &kernel, Region &region, ArrayRef<IndexExpr> at,
                      LaneAnalysis *outer);

/// An index that is the same in every lane.
SmallVector<LaneIndex, 4> inEveryLane(ArrayRef<IndexExpr> at);

} // namespace fly
