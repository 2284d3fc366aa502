// What a CPU's schedules of integer dot products share: each operand as bytes of the sign that the
// instruction wants, the groups of terms with one scale, and the chain of instructions for a sum.
//
// A weight is `(byte + lift) * scale + offset`. So a group adds `lift` times the sum of its
// activations to its integer sum, and `offset` times that sum to the total. Both are staged.
#pragma once

#include "Schedule/Contract/CpuLoops.h"
#include "Schedule/Contract/Epilogue.h"

namespace fly {

/// Values of a prologue. The floats may be null.
struct ByteOperand {
  Value code, byte, scale, offset;
  Interval range;
  int64_t lift = 0;
};

class ByteProduct {
public:
  /// None unless both operands are small integers, with scales that last for 16 terms or more.
  static std::optional<ByteProduct> of(Product &product);

  /// The elements of a tile in an order that is cheap to decode, in which each run of `together`
  /// lies in one group. With `byGroups` the groups keep their order.
  SmallVector<int64_t> cheapestOrder(int64_t together, bool byGroups) const;
  LaneIndex termsAt(const IndexExpr &tile, ArrayRef<int64_t> elements) const;
  /// A lane for each group of a tile.
  Value emitForGroups(Value ofWeights, const Place &place, const IndexExpr &tile) const;
  Value emitActivationScales(const Place &place, const IndexExpr &tile) const;
  Value emitWeights(const ByteOperand &weight, const Place &place, const LaneIndex &terms) const;
  Value emitActivations(const Place &place, const LaneIndex &terms) const;

  int64_t groupsInTile() const { return plan.tileSize() / group; }
  bool hasOffsets() const;
  /// The position of a weight's among the `lifts`.
  int64_t liftOf(const ByteOperand &weight) const {
    return llvm::find(lifts, weight.lift) - lifts.begin();
  }
  /// Adds an integer sum to a total. The scale may be null.
  Value addScaled(Value sum, Value scale, Value total) const;

  /// Runs the epilogue for the rows of a work item, whose sums `sumAt` places in the thread's
  /// memory.
  using SumPlace =
      function_ref<IndexExpr(int64_t accumulator, const IndexExpr &row, const IndexExpr &column)>;
  void finishItem(const Place &corner, int64_t rows, const IndexExpr &columns,
                  SumPlace sumAt) const;

  Product &product;
  TermPlan plan;
  ByteOperand activation;
  SmallVector<ByteOperand, 2> weights;
  /// Those that are not 0, each once.
  SmallVector<int64_t, 1> lifts;
  /// The neighbouring terms that share their scales, and those of one vector.
  int64_t group = 0, lanes = 0;

private:
  ByteProduct(Product &product, TermPlan plan) : product(product), plan(std::move(plan)) {}
  ByteOperand weightOf(const NarrowFactor &factor) const;
  bool findGroup();
};

/// One vector of integer sums, as it grows.
class DotChain {
public:
  DotChain(const ByteProduct &bytes, Interval weights, Value initial, bool squares = false);
  /// For the sums of the activations themselves.
  DotChain(const ByteProduct &bytes, int64_t lanes, bool squares = false);

  void add(Value weightBytes, Value activationBytes);
  void addActivations(Value activationBytes);
  Value finish();

private:
  Builder &b;
  std::array<int64_t, 2> weights, activations;
  bool squares;
  Value sums;
  /// Where the chip adds only pairs: their sums in 16 bits, and the steps that surely fit them.
  Value pairs;
  int64_t steps = 0, mostSteps = 0;
};

/// With lanes along the terms, for a few columns; and with lanes across the columns, for many.
void scheduleDotsAlong(const ByteProduct &bytes);
void scheduleDotsAcross(const ByteProduct &bytes);

} // namespace fly
