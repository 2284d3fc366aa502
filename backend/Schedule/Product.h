// A matrix product, as its schedules see it. Each of `batches` products has `rows` of weights and
// `columns` of activations, and each output sums the terms of one row and one column. Which
// dimension of the map is which follows from what the weights and the activations depend on.
//
// The order of the terms is free. So they are taken in the order in which the weights are cheapest
// to decode, and the activations are permuted to match. That stands in for repacking the weights.
#pragma once

#include "Decode/DecodeEmitter.h"
#include "Schedule/Tiling.h"

namespace fly {

/// One output.
struct Place {
  IndexExpr batch = 0, row = 0, column = 0;
};

/// The body of a product for one output, with some of its terms side by side.
struct TermEmitter {
  TermEmitter(ScheduledKernel &kernel, ArrayRef<IndexExpr> output, ReduceOp op,
              const LaneIndex &terms, unsigned lanes);

  DecodeEmitter output, terms;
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

class Product {
public:
  /// None unless the kernel is one product of known depth, with arithmetic after it.
  static std::optional<Product> find(ScheduledKernel &kernel);

  /// Tiles of about `elements` terms, in runs that share all the scales they can.
  std::optional<TermPlan> planTerms(int64_t elements);
  SmallVector<RowLoad> findRowLoads();
  /// Whether the rows' codes share words, while their terms lie apart.
  bool isPackedAcrossRows();

  TermEmitter emitterAt(const Place &place, const LaneIndex &terms, unsigned lanes);
  /// For asking about the first run of any tile of any output. It must emit nothing.
  TermEmitter probe(const TermPlan &plan, unsigned lanes);
  TermEmitter probe(const TermPlan &plan) { return probe(plan, plan.lanes()); }

  /// The `group`-th `count` rows. Those past the last one repeat others.
  Indices rowsOfGroup(const IndexExpr &group, int64_t count);
  /// If the place exists: adds the terms that fill no tile to `sum`, and stores what follows.
  void finishOutput(const Place &place, const TermPlan &plan, function_ref<Value()> sum);

  ScheduledKernel &kernel;
  ReduceOp op;
  /// The factors of a term, as `f32`.
  Value activation, weight;
  IndexExpr batches = 1, rows = 1, columns = 1;

private:
  enum class Role : uint8_t { Batch, Row, Column };

  Product(ScheduledKernel &kernel, ReduceOp op, arith::MulFOp term);
  Indices indexOf(const Place &place) const;
  Place anyPlace();
  size_t varyingLoads(DecodeEmitter &terms) const;

  Indices extents;
  SmallVector<Role> roles;
  llvm::SetVector<Operation *> weightOps;
};

} // namespace fly
