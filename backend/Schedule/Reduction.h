#pragma once

#include "Decode/DecodeEmitter.h"
#include "Schedule/Tiling.h"

namespace fly {

/// The running result of a `fly.reduce`: a value, and its position if that is what is wanted.
using Partial = SmallVector<Value, 2>;

/// The algebra of one `fly.reduce`, on scalars or lane by lane on vectors.
class Reduction {
public:
  Reduction(ScheduledKernel &kernel, ReduceOp op) : kernel(kernel), op(op) {}

  Partial identity(unsigned lanes);
  /// Folds the body's values at the indices of `run` into `partial`.
  Partial accumulate(const Partial &partial, DecodeEmitter &outer, const Run &run, unsigned lanes);
  Partial combine(const Partial &first, const Partial &second);
  Partial acrossLanes(Partial partial);
  static Value resultOf(const Partial &partial) { return partial.back(); }

  /// Emits what the body takes from around it, so that it is computed before any loop.
  void emitCaptures(DecodeEmitter &outer);

private:
  Value beats(Value challenger, Value holder);

  ScheduledKernel &kernel;
  ReduceOp op;
};

/// Reduces by a loop, or unrolled if it is short, with a separate result in each lane.
Value emitSerialReduction(DecodeEmitter &outer, ReduceOp op);

} // namespace fly
