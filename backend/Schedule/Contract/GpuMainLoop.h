#pragma once

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {

/// The loop over a block's turns: get the activations, decode and multiply. It is a plain loop, and
/// `fly-prefetch` later starts its loads a turn early.
class GpuMainLoop {
public:
  GpuMainLoop(const GpuDivision &work, ActivationSource &activations, WeightLoader &weights)
      : work(work), kernel(work.kernel), b(kernel.b), activations(activations), weights(weights) {}

  /// This lane's sums over `count` turns of the same outputs, in the order of
  /// `GpuDivision::sumTiles`.
  SmallVector<Value> emit(const Turn &first, const IndexExpr &count);

private:
  using Sums = SmallVector<Value>;

  /// Some terms of a lane's tile, from `first` on, as `WeightLoader` gives them.
  struct Decoded {
    int64_t first, count;
    SmallVector<Value> words;
    ArrayRef<Value> scales;
  };

  int64_t termsAtOnce() const;
  IndexExpr tileOf(const Turn &turn) const;
  Sums emitTurn(const Turn &turn, Sums sums);
  Sums emitTurnInPasses(const Turn &turn, Sums totals);
  Sums addCompensated(const Sums &terms, ValueRange carried);
  void runSteps(const Turn &turn, const Decoded &decoded, Sums &sums);
  Value startStep(const Turn &turn, const Decoded &decoded, int64_t term, int64_t rowTile,
                  int64_t firstColumn, Value sums);
  Value weightsOfStep(const Decoded &decoded, int64_t rowTile, int64_t term);
  Value multiply(Value weightWords, Value activationWords, Value sums, ValueRange scales,
                 int64_t step);
  Value scalesOfSums(const Turn &turn, int64_t rowTile);
  Value promote(Value sums, Value scales, Value total);
  Sums promoteAll(const Turn &turn, Sums sums, ValueRange totals = {});

  const GpuDivision &work;
  ScheduledKernel &kernel;
  Builder &b;
  ActivationSource &activations;
  WeightLoader &weights;
};

} // namespace fly
