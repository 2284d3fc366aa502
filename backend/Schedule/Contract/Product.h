// A `fly.contract`, as its schedules see it. Each of `batches` products has `rows` of weights (its
// n) and `columns` of activations (its m), and each output sums the terms of one row and one
// column.
//
// The order of the terms is free. So they are taken in the order in which the weights are cheapest
// to decode, and the activations are permuted to match. That stands in for repacking the weights.
#pragma once

#include "Decode/NarrowWords.h"
#include "Schedule/Contract/ColumnStatistics.h"
#include "Schedule/Contract/Groups.h"
#include "Schedule/Tiling.h"

#include <deque>

namespace fly {

constexpr unsigned kSumBytes = 4;

/// One output. Where batches are grouped, the column is a slot, and the batch any of its panel.
struct Place {
  IndexExpr batch = 0, row = 0, column = 0;
};

/// A tiling of the terms, and the order of the lanes in each of its runs.
struct TermPlan {
  Tiling tiling;
  /// Lane i takes the term `order[i]` past the run's first. Its length divides the run's.
  SmallVector<int64_t> order = {0};
  /// How many of the places that a weight is read from differ between the lanes of a run.
  size_t varyingLoads = std::numeric_limits<size_t>::max();

  int64_t tiles() const { return tiling.whole.tileCount().getConstant(); }
  int64_t tileSize() const { return tiling.whole.tileSize(); }
  unsigned lanes() const { return tiling.whole.lanes; }

  /// The terms that `count` lanes take, from an element of a tile on.
  LaneIndex termsAt(const IndexExpr &tile, const IndexExpr &element, unsigned count) const;
};

/// A load of the weights that moves with the row, and how many elements a step moves it.
struct RowLoad {
  LoadOp op;
  /// Zero if the steps differ.
  int64_t rowStride, termStride;
};

/// An operand as its prologue yields it, and in the type of the sums.
struct Factor {
  Value narrow, wide;
};

/// How a GPU multiplies the operands' codes in their place.
struct Narrowing {
  NarrowWords activation;
  std::vector<NarrowWords> weights;
  /// Whether the instruction applies the operands' powers of two.
  bool isScaled = false;
  /// Whether its sums are scaled and added to `f32` totals after each turn, and not just at the
  /// end.
  bool promotesByTurn = false;
  /// Whether the scales suit only lanes that multiply by themselves.
  bool needsLanes = false;

  Type sumType() const;
  /// Whether 8-bit operands must lie across the slots, as `MatrixInstruction::isScaled` has it.
  bool crossesSlots() const;
  bool stagesExponents() const { return isScaled && activation.factor.exponent; }
};

class Product {
public:
  /// None unless its depth is known.
  static std::optional<Product> of(ScheduledKernel &kernel, ContractOp op);

  /// Tiles of about `elements` terms, in runs that share all the scales they can.
  std::optional<TermPlan> planTerms(int64_t elements);
  SmallVector<RowLoad> findRowLoads();
  /// Whether the rows' codes share words, while their terms lie apart.
  bool isPackedAcrossRows();

  /// As the op's regions have it. A slot with no batch repeats another.
  Place inOp(const Place &place);
  /// Whether it is neither past the last one, nor a slot with no batch.
  Value hasColumn(const IndexExpr &column);
  /// The prologues, with some terms side by side.
  Value emitActivations(Value factor, const Place &place, const LaneIndex &terms, unsigned lanes);
  Value withActivations(const Place &place, const LaneIndex &terms, unsigned lanes,
                        function_ref<Value(DecodeEmitter &)> use);
  DecodeEmitter weightsAt(const Place &place, const LaneIndex &terms, unsigned lanes);
  /// An index that is not known, for a probe.
  IndexExpr anyBelow(const IndexExpr &extent);
  /// For asking about the first run of any tile of any row. It must emit nothing.
  DecodeEmitter probe(const TermPlan &plan, unsigned lanes);
  DecodeEmitter probe(const TermPlan &plan) { return probe(plan, plan.lanes()); }

  /// Of the activation, and then of each weight.
  std::vector<FactorFinder> findFactors(std::deque<DecodeEmitter> &probes);
  /// Whether the terms have the same values of a prologue, some of which may be null, in any row.
  bool sharesValues(Region &prologue, ArrayRef<Value> values, const LaneIndex &terms);
  /// The same for all terms.
  static bool sharesValues(Region &prologue, ArrayRef<Value> values);

  /// The `group`-th `count` rows. Those past the last one repeat others.
  Indices rowsOfGroup(const IndexExpr &group, int64_t count);

  /// The type that both operands are values of.
  Type operandType() const { return activation.narrow.getType(); }
  Type sumType() const { return activation.wide.getType(); }
  bool isExact() const { return sumType().isInteger(); }
  /// Of an operand, as a GPU's instruction takes it.
  int64_t weightBits() const;
  int64_t activationBits() const;
  /// The room of so many staged activations, without their scales; and of a whole tile.
  int64_t stagedBytes(int64_t terms) const {
    return terms * llvm::bit_ceil<uint64_t>(activationBits()) / 8;
  }
  int64_t stagedTileBytes(int64_t terms) const;
  /// The size of an element of the staged activations.
  int64_t stagedUnit() const { return llvm::divideCeilSigned(activationBits(), 8); }
  int64_t accumulators() const { return std::ssize(weights); }

  /// What the schedule should suit: a power of two, or the panel of groups.
  int64_t typicalColumns();
  int64_t typicalBatches();

  bool isStaged() { return op.getTile().has_value(); }
  /// Of a product in phases: the blocks that share each sum's terms, and the workspace.
  int64_t splits() { return op.getSplits().value_or(1); }
  /// Its share of the launch's streams; 0 if each block has outputs of its own.
  int64_t streams();
  Value stagedActivations() { return kernel.argument(op.getWorkspace().front()); }
  Value splitSums() { return kernel.argument(op.getWorkspace().back()); }

  ScheduledKernel &kernel;
  ContractOp op;
  Factor activation;
  SmallVector<Factor, 2> weights;
  IndexExpr batches, rows, columns;
  int64_t depth;
  ColumnStatistics statistics;
  std::optional<Groups> groups;
  std::optional<Narrowing> narrowing;

private:
  Product(ScheduledKernel &kernel, ContractOp op);
};

/// The most additions in a row to one `f32` whose roundings, if they all go one way, stay well
/// inside the error bound of a product of `operands`.
int64_t longestChain(Type operands);

/// Of a launch's streams, those of a section whose weights have `rows` of `allRows`.
inline int64_t shareOfStreams(int64_t streams, int64_t rows, int64_t allRows) {
  return streams == 0 ? 0 : std::max<int64_t>(streams * rows / allRows, 1);
}

/// Replaces the op with a `fly.map` of sums, which every machine can schedule.
void expandContract(ContractOp op);

} // namespace fly
