#pragma once

#include "Schedule/Contract/Epilogue.h"
#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// Takes a block's sums from the lanes that made them to threads with one output each. The waves'
/// shares meet in shared memory and are added in a fixed order, so nothing is atomic.
class SumExchange {
public:
  /// It works in rounds, of as many columns as fit in `spareBytes`.
  SumExchange(const GpuDivision &work, int64_t spareBytes);

  int64_t sharedBytes() const { return tilesInRound * tileBytes(); }
  /// Before the main loop. Where each thread has few outputs, it starts their epilogues' reads.
  void readAhead(Epilogue &epilogue);
  void emit(Value shared, ArrayRef<Value> sums, Epilogue &epilogue) const;

private:
  /// Columns and rows, of the round that starts at a tile of columns.
  Indices outputsFrom(int64_t first) const;
  Place placeOf(int64_t first, const Indices &at) const;
  int64_t shares() const;
  int64_t rowStride() const { return work.blocking.rows() + 1; }
  int64_t tileBytes() const;
  IndexExpr sumAt(int64_t accumulator, const IndexExpr &share, const IndexExpr &column,
                  const IndexExpr &row) const;
  void write(Value shared, Value sums, int64_t accumulator, int64_t rowTile,
             int64_t columnTile) const;
  Value addShares(Value shared, int64_t accumulator, const IndexExpr &column,
                  const IndexExpr &row) const;

  const GpuDivision &work;
  int64_t tilesInRound;
  std::vector<std::pair<Indices, DecodeEmitter *>> ahead;
};

} // namespace fly
