#pragma once

#include "Dialect/MatrixInstructions.h"
#include "Target/Conversion.h"

namespace fly {

/// A line of a CPU's cache.
constexpr int64_t kLineBytes = 64;

/// All that a schedule knows of a chip.
struct Machine {
  /// The threads of a block and of a wave; 0 on a CPU.
  unsigned blockThreads = 0;
  unsigned waveSize = 0;

  /// A tile grows until it writes and reads this many contiguous bytes, or has `maxTile` elements.
  unsigned tileStoreBytes = 0;
  unsigned tileLoadBytes = 0;
  unsigned maxTile = 0;
  /// How far apart, in elements, the parts of a tile may lie. A CPU stores best in one stream.
  int64_t maxTileReach = std::numeric_limits<int64_t>::max();
  /// The length of the vectors that a tile is computed in.
  unsigned minLanes = 1;
  unsigned maxLanes = 0;

  unsigned widestAccess = 0;
  /// An access must be aligned to its size or to this, whichever is less.
  unsigned accessAlignment = 1;

  /// The table entries that one permute instruction picks from; 0 if there is none.
  unsigned permuteEntries = 0;
  /// The distance in bits between the four byte numbers in the selector of a GPU's permute.
  unsigned selectorSpacing = 0;
  /// The longest table that is looked up in registers.
  unsigned registerTableEntries = 0;
  /// The room for one table for each value of a byte.
  unsigned tableSetBytes = 0;
  /// Whether a CPU must split a table of floats into planes of bytes, and interleave the results.
  bool permutesOnlyBytes = false;

  /// It has the matrix instructions whose rows name one of these.
  ArrayRef<StringLiteral> matrixFeatures = {};
  /// Up to this batch, a dot product in each lane is cheaper than the matrix unit.
  unsigned dotColumns = 0;
  /// Whether one instruction adds two products to an `f32` sum, for each type of 16 bits.
  bool dotsHalves = false, dotsBFloats = false;
  /// The bytes of each operand that one instruction of a `fly.dot` takes; 0 if there is none.
  unsigned dotBytes = 0;
  /// Whether it wants one operand with a sign and one without, or else two alike.
  bool dotsMixedSigns = false;
  /// Whether it adds only pairs, in 16 bits; and whether it has `squares`.
  bool dotsPairs = false, dotsSquares = false;
  /// Whether it has `fly.block_dot`.
  bool dotsBlocks = false;
  /// Whether two `bf16` are multiplied and added in one step, as two `f16` are on every GPU.
  bool computesBFloatPairs = false;
  bool roundsToBFloat = true;
  /// Whether torch has only `f32` instructions for its own product of 16-bit floats.
  bool widensHalfProducts = false;
  /// What it converts to `f32` by itself, with the cheapest first.
  ArrayRef<CodeFormat> conversions = {};
  /// Whether its assembler moves reads down to their uses, unless a branch is in the way.
  bool putsReadsOff = false;
  /// Whether a kernel can start while the one before it drains.
  bool overlapsLaunches = false;
  /// Whether it has signals, and copies into shared memory that end at one.
  bool copiesInBulk = false;
  /// What a lane copies into shared memory in the background; 0 if that takes its registers.
  unsigned copyBytes = 0;
  /// Whether a matrix instruction takes the lanes that would decode meanwhile.
  bool multipliesOnLanes = false;
  /// If not 0, tests and fitting have settled these of a product's `Phases`.
  unsigned trialPanel = 0, trialTile = 0, trialSplits = 0, trialStreams = 0, trialRows = 0;
  /// Whether it lowers a lookup `across_wave`.
  bool looksUpAcrossWave = false;
  /// The multiprocessors of a GPU, and the shared memory of one block.
  unsigned processors = 1;
  unsigned sharedBytes = 0;
  /// Of a multiprocessor: its 32-bit registers, its SIMDs, and the waves that each of them holds.
  unsigned registerFile = 1 << 16, simds = 4, wavesInSimd = 16;
  /// What a multiprocessor does in a cycle: lanes, multiply-adds of 16-bit floats on its matrix
  /// unit, bytes of shared memory, and its share of the memory's bytes.
  unsigned lanesInCycle = 128, matrixTermsInCycle = 0, sharedBytesInCycle = 128;
  double bytesInCycle = 0;
  /// The float32 values that a CPU's vector register holds, and the registers.
  unsigned vectorFloats = 0, vectorRegisters = 0;

  bool isGpu() const { return blockThreads != 0; }

  /// The registers that the waves of a SIMD share, for each lane.
  unsigned laneRegisters() const { return registerFile / (simds * waveSize); }

  /// Where it `copiesInBulk`, a block's last group of waves may only produce, with few registers.
  static constexpr int64_t kProducers = 128, kProducerRegisters = 24;
  /// What each thread of a block starts with, if a multiprocessor holds so many.
  int64_t registersAtStart(int64_t threads, int64_t residents) const {
    return wholeRegisters(registerFile / (residents * threads));
  }
  /// What the other threads have once the producers have given theirs up.
  int64_t consumerRegisters(int64_t consumers, int64_t residents) const {
    int64_t threads = consumers + kProducers;
    return wholeRegisters(
        (threads * registersAtStart(threads, residents) - kProducers * kProducerRegisters) /
        consumers);
  }
  static int64_t wholeRegisters(int64_t count) { return std::min<int64_t>(count, 255) / 8 * 8; }

  bool hasDot(Type half) const { return half.isF16() ? dotsHalves : half.isBF16() && dotsBFloats; }

  bool has(const MatrixInstruction &row) const {
    return llvm::is_contained(matrixFeatures, row.feature);
  }

  /// Its instructions for operands of these storage types, in the table's order.
  SmallVector<const MatrixInstruction *> matrixInstructions(Type weights, Type activations) const {
    SmallVector<const MatrixInstruction *> rows;
    for (const MatrixInstruction &row : allMatrixInstructions())
      if (has(row) && row.weights(weights.getContext()) == weights &&
          row.activations(weights.getContext()) == activations)
        rows.push_back(&row);
    return rows;
  }
};

} // namespace fly
