#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

/// Has a CPU fetch the weights of a later group of rows while it works on this one. Its own
/// prefetcher falls behind rows that are read side by side, even where each has its own pages.
class RowPrefetch {
public:
  struct Pace {
    /// The rows of a group, and the steps of the loop over them.
    int64_t rows, steps;
    int64_t groupsAhead = 2;
    bool readsOnce = false;
  };

  /// Before the loop over a group of rows, which start at `first`.
  RowPrefetch(Product &product, const TermPlan &plan, const Place &first, const Pace &pace);

  /// Each step asks for an equal share.
  void emitShare(const IndexExpr &step);

private:
  /// The rows of one tensor. All is in elements.
  struct Stream {
    Value pointer, start;
    int64_t share;
  };

  ScheduledKernel &kernel;
  bool readsOnce;
  SmallVector<Stream> streams;
};

} // namespace fly
