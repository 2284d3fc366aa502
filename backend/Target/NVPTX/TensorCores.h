#pragma once

#include "Dialect/Builder.h"
#include "Target/Machine.h"

namespace fly {

Value emitMma(Builder &builder, MatrixStepOp step);

/// Hopper's wgmma. LLVM has no intrinsic for it.
Value startWgmma(Builder &builder, MatrixStartOp start, Value activations);
Value waitForWgmma(Builder &builder, MatrixWaitOp wait);
void fenceForWgmma(Builder &builder);

} // namespace fly
