#pragma once

#include "Dialect/Fly.h"

namespace fly {

/// Whether `op` is scalar arithmetic that a kernel may hold: the ops that `evaluate` knows.
bool isArithmetic(Operation *op);

/// What an arithmetic op gives for these bit patterns. Where the op has no defined result, as for
/// a division by zero, it gives some value.
APInt evaluate(Operation *op, ArrayRef<APInt> operands);

} // namespace fly
