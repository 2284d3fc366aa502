#pragma once

#include "Dialect/Builder.h"

namespace fly {

Value emitMma(Builder &builder, MatrixStepOp step);

Value startWgmma(Builder &builder, MatrixStartOp start, Value activations);
Value waitForWgmma(Builder &builder, MatrixWaitOp wait);

} // namespace fly
