// The NVVM dialect's ops. Its header is slow to compile, so Nvvm.cpp alone includes it.
#pragma once

#include "Dialect/MatrixInstructions.h"

namespace fly::nvvm {

void registerDialect(DialectRegistry &registry);

Value threadId(ImplicitLocOpBuilder &builder);
/// `axis` is 'x' or 'y'.
Value blockId(ImplicitLocOpBuilder &builder, char axis);
void barrier(ImplicitLocOpBuilder &builder, std::optional<uint32_t> threads);
void setRegisters(ImplicitLocOpBuilder &builder, int64_t count, bool isFewer);

void waitForEarlierGrids(ImplicitLocOpBuilder &builder);
void launchDependents(ImplicitLocOpBuilder &builder);

/// Of an `mbarrier`.
void initBarrier(ImplicitLocOpBuilder &builder, Value barrier, Value arrivals);
void arriveAtBarrier(ImplicitLocOpBuilder &builder, Value barrier);
/// The copy's end is one arrival.
void copyInBulk(ImplicitLocOpBuilder &builder, Value to, Value from, Value barrier, Value bytes);

/// One thread's copy into shared memory, and the wait for all of its own.
void startCopy(ImplicitLocOpBuilder &builder, Value to, Value from, unsigned bytes);
void waitForCopies(ImplicitLocOpBuilder &builder);

/// The whole warp takes part in these.
Value shuffleXor(ImplicitLocOpBuilder &builder, Value value, int64_t mask);
Value readFirstLane(ImplicitLocOpBuilder &builder, Value value);

Value permuteBytes(ImplicitLocOpBuilder &builder, Value low, Value high, Value selector);
/// Two 8-bit floats in an `i16`, as two `f16`.
Value widenFloat8Pair(ImplicitLocOpBuilder &builder, Value codes, Type float8);
/// Two `f32` as two 16-bit floats, each the nearest.
Value roundPair(ImplicitLocOpBuilder &builder, Value first, Value second, Type half);

/// What PTX calls a storage type.
std::string nameOf(Type type);

/// The operands are lists of registers, and the result is a struct of them.
Value mma(ImplicitLocOpBuilder &builder, const MatrixInstruction &row, Type result,
          ValueRange weights, ValueRange activations, ValueRange sums);

/// Of four bytes on each side.
Value dotOfBytes(ImplicitLocOpBuilder &builder, Value left, bool isLeftSigned, Value right,
                 bool isRightSigned, Value sum);

void wgmmaFence(ImplicitLocOpBuilder &builder);
void wgmmaCommit(ImplicitLocOpBuilder &builder);
void wgmmaWaitForAll(ImplicitLocOpBuilder &builder);
/// Orders this thread's writes to shared memory before a wgmma's reads.
void fenceSharedWrites(ImplicitLocOpBuilder &builder);

} // namespace fly::nvvm
