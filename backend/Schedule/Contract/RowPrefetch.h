#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

/// Has a CPU fetch the weights of a later group of rows while it works on this one. Its own
/// prefetcher follows one stream in a page, and so loses short rows that are read side by side.
class RowPrefetch {
public:
  struct Pace {
    /// The rows of a group, and the steps of the loop over them.
    int64_t rows, steps;
    int64_t groupsAhead = 2;
    /// Whether the chip would not follow rows of a page or more by itself either.
    bool takesLongRows = false;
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
