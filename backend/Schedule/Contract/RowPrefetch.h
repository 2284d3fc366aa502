#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

/// Has a CPU fetch the weights of a later group of rows while it works on this one. Its own
/// prefetcher follows one stream in a page, and so loses short rows that are read side by side.
class RowPrefetch {
public:
  /// Before the loop over the tiles of `rows` rows, which start at `first`.
  RowPrefetch(Product &product, const TermPlan &plan, const Place &first, int64_t rows);

  /// Each tile asks for an equal share.
  void emitShare(const IndexExpr &tile);

private:
  /// The rows of one tensor. All is in elements.
  struct Stream {
    Value pointer, start;
    int64_t group, share;
  };

  ScheduledKernel &kernel;
  SmallVector<Stream> streams;
};

} // namespace fly
