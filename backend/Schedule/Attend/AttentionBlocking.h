// How a GPU takes on attention.
//
// The queries are the operand of the matrix instruction whose sums stay with their line. So a lane
// holds some scores of its own query, just where the second product wants their weights, and
// nothing passes through shared memory before the end. Keys and values go from memory straight to
// the lane that decodes them.
#pragma once

#include "Target/Machine.h"

namespace fly {

struct AttentionShape {
  Type operands;
  /// The groups are a guess.
  int64_t groups, parts, queries, depth, columns;
};

struct AttentionBlocking {
  /// None unless the machine has a matrix instruction that suits the shape.
  static std::optional<AttentionBlocking> choose(const Machine &machine,
                                                 const AttentionShape &shape);

  const MatrixUnit &unit() const { return instruction->unit; }
  /// What one matrix step gives a lane, for each of its queries.
  int64_t sumsInStep() const { return unit().sumsPerLane / unit().rowsPerLine; }
  int64_t keysInTurn() const { return keyTiles * unit().lines; }

  const MatrixInstruction *instruction;
  /// The waves of a block take turns at the keys.
  int64_t waves;
  /// In each tile of a turn, a line has one key.
  int64_t keyTiles;
  /// Blocks that share the columns of one group's values. Each works out all the scores.
  int64_t slices;
  /// Whether a wave reads its next turn while it works on one.
  bool prefetches = false;
};

} // namespace fly
