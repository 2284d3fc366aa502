#pragma once

#include "Schedule/Contract/Product.h"

#include <deque>

namespace fly {

/// What is left of an output once a main loop has summed its whole tiles, on any machine.
///
/// A main loop may take shortcuts that are right only over part of the range of floats, if it can
/// tell from a sum that they may have failed. Such a sum is then worked out again, as it is
/// written.
class Epilogue {
public:
  Epilogue(Product &product, const TermPlan &plan)
      : product(product), kernel(product.kernel), b(kernel.b), plan(plan) {}

  /// Doubts a sum that is not finite, or is below `smallest` but not zero. `terms` tiles the loop
  /// that replaces it.
  void doubtSums(Tiling terms, double smallest) { doubt = {std::move(terms), smallest}; }

  /// The neighbouring rows that it can take side by side, up to `most`.
  unsigned lanesUpTo(unsigned most) const;
  /// Those of each lane, besides its sums.
  int64_t reads() const;

  /// Starts the reads that the outputs from a place on need besides their sums.
  DecodeEmitter &readAhead(const Place &place, unsigned lanes);

  /// If the place exists: completes each accumulator's `sumOf`, and runs the op's epilogue. `ahead`
  /// is what `readAhead` gave for the place. A split's sums are only stored.
  void emit(const Place &place, function_ref<Value(int64_t accumulator)> sumOf,
            DecodeEmitter *ahead = nullptr, unsigned lanes = 1);

  /// Each accumulator's sums for some neighbouring rows of a column.
  struct Column {
    IndexExpr index;
    SmallVector<Value> sums;
  };
  /// Whether `emitColumns` is worth a copy of the op's epilogue for each.
  bool isShort() const;
  /// Likewise for later and later columns, from the place's on, with no branch between them.
  void emitColumns(const Place &first, ArrayRef<Column> columns);

  /// Set where a block has only a split of the terms.
  std::optional<IndexExpr> split;

private:
  using Sums = SmallVector<Value>;
  struct Doubt {
    Tiling terms;
    double smallest;
  };

  bool hasLoops() const;
  Sums addTerms(const Place &place, const TileSpace &terms, const Sums &sums);
  DecodeEmitter &outputAt(const Place &place, unsigned lanes);
  Sums confirm(const Place &place, const Sums &sums);
  Sums redo(const Place &place);
  void ifExists(const Place &place, unsigned lanes, function_ref<void(const Place &inside)> body);
  void store(DecodeEmitter &output, ArrayRef<Value> sums);

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  const TermPlan &plan;
  std::optional<Doubt> doubt;
  std::deque<DecodeEmitter> outputs;
};

/// The launch that adds the splits' sums, and runs the epilogue.
void scheduleFinish(Product &product, const TermPlan &plan);

/// The sum of a vector's lanes, by halves.
Value addLanes(Builder &b, Value vector);

} // namespace fly
