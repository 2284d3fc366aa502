// A `fly.block_dot` is four tiles of sums, from two tiles of each operand.
#pragma once

#include "Dialect/Builder.h"

namespace fly::amx {

void setUp(Builder &builder, BlockUnitOp unit);
/// `memory` is the thread's own.
void multiply(Builder &builder, BlockDotOp dot, Value memory);

} // namespace fly::amx
