#pragma once

#include "Analysis/IndexExpr.h"
#include "Dialect/Fly.h"

#include "llvm/IR/ConstantRange.h"
#include "llvm/Support/KnownBits.h"

namespace fly {

/// What holds for an integer value at every index.
struct Facts {
  llvm::KnownBits bits;
  llvm::ConstantRange range;

  bool allows(const APInt &value) const;
  Interval signedInterval() const;
};

/// Known bits and ranges of the integers in an unscheduled kernel, computed on demand. Each
/// sharpens the other: `x & 15` has a range, and `(x & 15) + 1` has known high bits.
class ValueFacts {
public:
  explicit ValueFacts(KernelOp kernel);

  Facts of(Value value);
  /// The outcome of a comparison, if it is always the same.
  std::optional<bool> decide(arith::CmpIOp compare);

  /// The values that a size symbol can take.
  static Interval symbolRange(bool wide);

private:
  Facts ofArgument(BlockArgument argument);
  Facts ofResult(Operation *op);
  Facts below(Value limit);

  bool wide;
  DenseMap<Value, Facts> known;
};

} // namespace fly
