#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

class Product;
struct Place;

/// What the activations' prologue works out from a whole column, as a norm does. A block does that
/// once for its columns, before it stages any, and keeps the results in shared memory.
class ColumnStatistics {
public:
  explicit ColumnStatistics(ContractOp op);

  /// The most shared memory that this takes for each thread of a GPU's block.
  int64_t bytesForThread() const;

  /// For `count` columns from the corner's on, which is a multiple of that.
  void emit(Product &product, const Place &corner, int64_t count);
  /// Tells a prologue of one of those columns what has been worked out.
  void define(DecodeEmitter &prologue, const Place &place) const;

private:
  SmallVector<Value> values;
  SmallVector<ReduceOp> reductions;
  int64_t start = 0, columns = 1;
};

} // namespace fly
