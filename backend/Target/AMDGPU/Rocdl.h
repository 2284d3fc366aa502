// The ROCDL dialect's ops. Its header is slow to compile, so Rocdl.cpp alone includes it.
#pragma once

#include "Dialect/MatrixInstructions.h"
#include "Target/Conversion.h"

namespace fly::rocdl {

void registerDialect(DialectRegistry &registry);

Value threadId(ImplicitLocOpBuilder &builder);
/// `axis` is 'x' or 'y'.
Value blockId(ImplicitLocOpBuilder &builder, char axis);
void barrier(ImplicitLocOpBuilder &builder);
void setPriority(ImplicitLocOpBuilder &builder, bool raised);

/// CDNA's load straight into LDS. Only `inWave` differs between the lanes.
void startCopy(ImplicitLocOpBuilder &builder, Value to, Value from, unsigned displacement,
               Value inWave, unsigned bytes);
/// CDNA's wait for all reads of device memory, those into LDS too.
void waitForReads(ImplicitLocOpBuilder &builder);

Value readFirstLane(ImplicitLocOpBuilder &builder, Value value);
/// `mask` is below 32. The whole wave takes part in these.
Value shuffleXor(ImplicitLocOpBuilder &builder, Value value, int64_t mask);
/// The value of lane `address / 4`.
Value readLane(ImplicitLocOpBuilder &builder, Value value, Value address);

/// The `pair`-th two 8-bit floats of a word, as `f32`.
Value widenFloat8Pair(ImplicitLocOpBuilder &builder, CodeFormat format, Value word, unsigned pair);
/// Likewise for 4-bit floats, times the power of two in `scale`.
Value widenFloat4Pair(ImplicitLocOpBuilder &builder, Value word, unsigned pair, Value scale);
/// Likewise for all 32 6-bit floats in six words.
Value widenFloat6(ImplicitLocOpBuilder &builder, CodeFormat format, Value words, Value scale);

/// Words, as those of `fly.matrix_step` are.
struct MatrixOperands {
  Value weights, activations, sums;
};
Value multiply(ImplicitLocOpBuilder &builder, const MatrixInstruction &row, MatrixOperands operands,
               ValueRange scales, unsigned scaleByte);

} // namespace fly::rocdl
