// At a batch of one or two, a matrix instruction has columns to spare. Each slot puts its
// activations in columns of its own, so each lane gets back the sums of just its own terms. The
// weights can then go in as bare codes, and the lane scales the sums of each run that shares a
// scale.
#pragma once

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {

class ScaledRuns {
public:
  /// Whether that is possible, and cheaper than decoding the weights.
  static bool suits(Product &product, const TermPlan &plan, const Blocking &blocking);

  ScaledRuns(const GpuDivision &work, const ActivationSource &activations)
      : work(work), b(work.kernel.b), activations(activations) {}

  /// Adds this lane's tile to its sums.
  void addTile(const Turn &turn, const IndexExpr &tile, MutableArrayRef<Value> sums);
  /// Gives each lane the sums of its whole line.
  Value addSlots(Value sums);

private:
  /// Of one tile of rows, which has words for each of a lane's.
  Value multiply(ArrayRef<Value> rows, Value own);
  /// Of one tile of rows. Those of spare columns are zero.
  Value forEachSum(function_ref<Value(unsigned)> sumAt);

  const GpuDivision &work;
  Builder &b;
  const ActivationSource &activations;
};

} // namespace fly
