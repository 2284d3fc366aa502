#pragma once

#include "Target/Machine.h"

namespace fly {

/// How a GPU block takes on its part of a product.
struct Blocking {
  /// Null if each lane multiplies a word of weights by itself, and keeps its own sums.
  const MatrixInstruction *instruction = nullptr;
  MatrixUnit unit;
  /// The activations that a block multiplies its weights by.
  int64_t columns = 1;
  /// Of each accumulator. The matrix unit takes all of a lane's rows `rowsPerLine` at a time, so
  /// two accumulators may share a tile.
  int64_t rowsInLane = 1;
  /// The waves of a block: side by side along the rows, and along the terms.
  int64_t rowWaves = 1, termWaves = 1;
  /// The terms of each row that a lane takes in one turn.
  int64_t terms = 32;
  /// The turns whose activations shared memory holds.
  int64_t ringTurns = 2;
  /// If not 0, the launch has this many blocks, which share out all turns. Each then has some bytes
  /// of shared memory to spare beside its ring.
  int64_t streams = 0, spareBytes = 0;
  /// Whether one more group of waves fills the ring; and the blocks on a multiprocessor.
  bool hasProducer = false;
  int64_t residents = 1;
  /// As `ScaledRuns` has it.
  bool scalesRuns = false;

  /// Whether groups of waves run the matrix instruction together.
  bool grouped() const { return instruction && instruction->waves > 1; }
  int64_t producerThreads() const { return hasProducer ? Machine::kProducers : 0; }
  int64_t rows() const { return rowWaves * rowsInLane * unit.lines; }
  int64_t rowTiles(int64_t accumulators) const {
    return accumulators * rowsInLane / unit.rowsPerLine;
  }
  /// A group of waves that promotes its sums has those of only so many columns in flight.
  int64_t columnsInPass() const;
  /// Whether a lane has whole sums, of neighbouring rows.
  bool sumsInLanes() const {
    return instruction && termWaves == 1 && unit.lanesShareRows && columns % unit.columns == 0;
  }
  /// A stream's run is a multiple of this many of a tile's turns. Streams that are at the same turn
  /// share their reads of a panel, without which the cache could not keep up with a wide one.
  int64_t grainOf(int64_t turns) const {
    constexpr int64_t kWidePanel = 128;
    return columns >= kWidePanel && turns % kPlacesInPanel == 0 ? turns / kPlacesInPanel : 1;
  }
  static constexpr int64_t kPlacesInPanel = 4;
  /// Of a block, for each accumulator.
  int64_t sums() const { return termWaves * rows() * columns; }
};

/// The sizes that a blocking is chosen for. Those that are not known are guesses.
struct ProductShape {
  int64_t batches, rows, columns, depth;
  /// Of an operand as it is multiplied, rounded up.
  int64_t elementBytes;
  /// What an activation takes in shared memory, and the scales of a tile of them.
  int64_t stagedBits, scaleBytes = 0;
  /// The sizes that a tile of terms can have.
  SmallVector<int64_t> tileSizes;
  bool packedAcrossRows;
  /// The stored bits of a weight, and whether two are decoded at once.
  int64_t codeBits = 8;
  bool decodesPairs = false;
  /// Whether a lane multiplies two in one instruction.
  bool hasDot = false;
  /// The weights that are decoded for each row and term, each with sums of its own.
  int64_t accumulators = 1;
  /// Whether a sum takes three registers, to carry its rounding error along.
  bool compensates = false;
  /// Whether it takes two: one for the instruction, and one for the total of the turns.
  bool promotes = false;
  /// The shared memory that each thread needs for the activations' statistics, unless they are
  /// staged.
  int64_t bytesForThread = 0;
  /// Of a block, if that is settled.
  std::optional<int64_t> threads;
  /// Of a product in phases: the columns of a block, and the blocks that share each sum's terms.
  int64_t panel = 0, splits = 1;
  bool isStaged = false;
  /// The launch's streams, if that is settled, and the sums that each can hand over.
  std::optional<int64_t> streams = 0;
  int64_t mostSums = std::numeric_limits<int64_t>::max();
  /// Whether decoding may take far longer than the estimates say.
  bool isCostly = false;
  /// Whether each weight takes more than a dozen ops.
  bool isLong = false;

  bool normalises() const { return bytesForThread > 0 && !isStaged; }
  int64_t tileBytes(int64_t terms) const { return terms * stagedBits / 8 + scaleBytes; }
};

constexpr int64_t kLeastPanel = 16;

/// The one that staged activations are laid out for. Null if there is none.
const MatrixInstruction *instructionForPhases(ArrayRef<const MatrixInstruction *> instructions);

/// The blockings that fit the machine, with the one that should be fastest first. Each uses one
/// of `instructions`, or the lanes' own arithmetic if there are none.
std::vector<Blocking> rankBlockings(const Machine &machine,
                                    ArrayRef<const MatrixInstruction *> instructions,
                                    const ProductShape &shape);

struct EstimatedBlocking {
  Blocking blocking;
  /// Through all phases; infinity if none fits.
  double cycles = INFINITY;
};
EstimatedBlocking bestBlocking(const Machine &machine,
                               ArrayRef<const MatrixInstruction *> instructions,
                               const ProductShape &shape);
/// For one decode into scratch, and the vendor's product.
double cyclesWithVendor(const Machine &machine, const ProductShape &shape);

/// Logs the blocking that was chosen, and the formulas of its estimates.
void logBlocking(const Machine &machine, const ProductShape &shape, const Blocking &blocking);

} // namespace fly
