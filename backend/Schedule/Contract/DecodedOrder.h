// Where the terms of a tile lie once a CPU has decoded them to bytes. A step reads only a few, so
// they may stay in the order that is cheapest to decode, if a loop over the groups can find them.
#pragma once

#include "Schedule/Contract/CpuBytes.h"

namespace fly {

class DecodedOrder {
public:
  /// A step takes `depth` terms. With `byGroups`, those of each group lie together.
  DecodedOrder(const ByteProduct &bytes, int64_t depth, bool byGroups);

  /// Of a step's bytes in a decoded row.
  IndexExpr offsetOf(const IndexExpr &group, int64_t step) const;

  /// The elements of a tile as they are decoded, and as the steps take them.
  SmallVector<int64_t> decoded, multiplied;

private:
  bool arrange(const ByteProduct &bytes, int64_t depth, bool byGroups);

  /// For each group of a tile, where each of its steps starts.
  SmallVector<SmallVector<int64_t>> starts;
};

} // namespace fly
