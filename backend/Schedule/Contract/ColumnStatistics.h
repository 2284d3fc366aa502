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
  int64_t bytesForColumn() const;

  /// For `count` columns from the corner's on, which is a multiple of that.
  void emit(Product &product, const Place &corner, int64_t count);
  /// Copies those of one such column to `stagedAt`, for the later launches of the product.
  void stage(Product &product, const IndexExpr &column) const;
  /// Tells a prologue of one of those columns, or an epilogue, what has been worked out.
  void define(Product &product, DecodeEmitter &prologue, const Place &place) const;
  void defineArguments(Product &product, DecodeEmitter &epilogue, const Place &place) const;

  /// Where the staged activations have them, by column and in bytes.
  IndexExpr stagedAt;

private:
  Value read(Product &product, size_t which, const IndexExpr &column) const;
  Value stagedPlaceOf(Product &product, const IndexExpr &column) const;

  SmallVector<Value> values;
  SmallVector<ReduceOp> reductions;
  /// No columns unless this block has worked them out.
  int64_t start = 0, columns = 0;
};

} // namespace fly
