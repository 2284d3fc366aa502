// Every matrix instruction that the compiler knows is one row of a table. The tile level's
// verifiers, the schedules and the targets all read that row.
#pragma once

#include "Prelude.h"

namespace fly {

/// How a wave multiplies a tile of weights by a tile of activations.
///
/// A lane is on one of `lines` lines and in one of `slots` slots. It brings `depth` terms from each
/// of its line's `rowsPerLine` rows of weights, and the same terms from its line's column of
/// activations. Which terms a slot has does not matter, so only the sums have a layout.
///
/// MFMA's 16x16x16 has 16 lines, 4 slots and a depth of 4. Lane 37 is on line 5 and in slot 2, so
/// it brings four terms of row 5 and of column 5, and holds the sums of rows 8 to 11 in column 5.
struct MatrixUnit {
  unsigned lines = 16, slots = 4, rowsPerLine = 1, depth = 4, columns = 16;
  /// Whether neighbouring lanes are on one line and hold sums for its rows. Otherwise they are in
  /// one slot, and each holds sums for its line's column.
  bool lanesShareRows = false;
  /// Sum i of the g-th lane of a line is in column, or row, g * laneStep + i * sumStep.
  unsigned sumsPerLane = 4, laneStep = 4, sumStep = 1;

  unsigned rows() const { return lines * rowsPerLine; }
  unsigned terms() const { return slots * depth; }
};

using TypeGetter = Type (*)(MLIRContext *);

struct MatrixInstruction {
  /// What a tile op calls it.
  StringRef name;
  /// The chips that list this feature have it.
  StringLiteral feature;
  /// Storage types, so they carry each operand's sign.
  TypeGetter weights = nullptr, activations = nullptr, sums;
  /// Of one wave.
  MatrixUnit unit;
  /// The upstream op that it lowers to, or the PTX mnemonic if there is none. AMD's 8-bit floats
  /// stand in it as {0} and {1}.
  StringLiteral op;
  /// If more than 1, this many waves run it together in the background, each on rows of its own.
  /// They read any multiple of `unit.columns` from shared memory, up to `mostColumns`.
  unsigned waves = 1, mostColumns = 0;
  /// Whether the upstream op wants its operands' elements as integers.
  bool takesBits = false;
  /// The terms that it takes in the time of one of 16-bit floats.
  unsigned rate = 1;
  /// Whether its sums keep fewer bits than their type has, so that only a few may follow each
  /// other.
  bool hasShortSums = false;
  /// Whether each slot's terms have a power of two as a scale. An 8-bit operand then lies across
  /// the slots: lane s brings half s % 2 of slot s / 2, and then the same half of slot s / 2 + 2.
  bool isScaled = false;

  unsigned threads() const { return waves * unit.rows() * unit.columns / unit.sumsPerLane; }
};

/// Where a chip has several for the same operands and waves, the faster comes first.
ArrayRef<MatrixInstruction> allMatrixInstructions();

/// Null if there is none of this name.
const MatrixInstruction *findMatrixInstruction(StringRef name);

} // namespace fly
