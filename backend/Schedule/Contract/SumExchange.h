#pragma once

#include "Schedule/Contract/Epilogue.h"
#include "Schedule/Contract/GpuDivision.h"

namespace fly {

/// Takes a block's sums from the lanes that made them to threads with one output each, or with a
/// few neighbours if there are many. The waves' shares meet in shared memory and are added in a
/// fixed order, so nothing is atomic. Lanes that have many whole sums finish them by themselves, so
/// no wave waits for another.
class SumExchange {
public:
  /// It works in rounds, of as many columns as fit in `spareBytes` of shared memory from `start`
  /// on.
  SumExchange(const GpuDivision &work, int64_t start, int64_t spareBytes);

  int64_t sharedEnd() const { return start + tilesInRound * tileBytes(); }
  /// Before the main loop. Where each thread has few outputs, it starts their epilogues' reads.
  void readAhead(const Place &firstOutput, Epilogue &epilogue);
  void emit(const Place &firstOutput, ArrayRef<Value> sums, Epilogue &epilogue);

private:
  /// A thread's outputs: their column and their first row in the round, and what has been read.
  struct Job {
    Indices at;
    DecodeEmitter *ahead;
  };

  /// Columns and groups of rows, of the round that starts at a tile of columns.
  Indices outputsFrom(int64_t first, unsigned lanes) const;
  Place placeOf(int64_t first, const Indices &at) const;
  int64_t shares() const;
  IndexExpr firstRowOf(const IndexExpr &line) const;
  /// The padding spreads columns over the banks.
  int64_t rowStride() const { return work.blocking.rows() + (hasManyOutputs ? 4 : 1); }
  int64_t tileBytes() const;
  IndexExpr sumAt(int64_t accumulator, const IndexExpr &share, const IndexExpr &column,
                  const IndexExpr &row) const;
  void write(ArrayRef<Value> sums, int64_t accumulator, int64_t firstTile, int64_t inRound) const;
  Value addShares(int64_t accumulator, const Indices &at, unsigned lanes) const;
  Job prepare(Epilogue &epilogue, int64_t first, const IndexExpr &output, unsigned lanes) const;
  void finishInLanes(ArrayRef<Value> sums, Epilogue &epilogue) const;
  void finishRound(Epilogue &epilogue, int64_t first) const;

  const GpuDivision &work;
  int64_t start;
  Place corner;
  bool hasManyOutputs;
  int64_t tilesInRound;
  std::vector<Job> ahead;
};

} // namespace fly
