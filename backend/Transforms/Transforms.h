#pragma once

#include "Dialect/Builder.h"
#include "Target/Machine.h"

namespace fly {

/// Refuses a kernel that is not made of sections, each a `fly.map` or `fly.contract` of loads,
/// arithmetic, reductions and stores.
LogicalResult checkAlgorithm(KernelOp kernel);

SmallVector<Operation *> sectionsOf(KernelOp kernel);

/// Takes a reduction out of another that it does not change with, as a mean is to its variance.
/// In a narrow product, all leaves a reduction that does not change in it.
void hoistReductions(KernelOp kernel);

/// Has the activations' prologue yield what the epilogue of a narrow product works out for a whole
/// column, so that a quantiser's scale is found once.
void shareStatistics(KernelOp kernel);

/// Rewrites `select(c, f(a), f(b))` as `f(select(c, a, b))` where `c` depends on the position. A
/// decode that treats its planes one by one then has a single code that everything depends on.
/// A choice between fields of one integer becomes a shift.
void mergeSelects(KernelOp kernel);

/// Removes the checks, guards and signed corrections that known bits and ranges make needless.
void simplifyByFacts(KernelOp kernel);

/// Marks a read from a tensor that begins and ends at multiples of `kChunkBytes`.
constexpr StringLiteral kChunksAttribute = "fly.whole_chunks";
constexpr int64_t kChunkBytes = 16;

/// Replaces each `fly.read_fields` with the widest reads that cover it, and a `fly.unpack`.
void mergeLoads(KernelOp kernel, const Machine &machine);

/// Replaces a lookup in a constant table with a few arithmetic ops, where they give the same table.
void applyDecodeIdioms(KernelOp kernel, const Machine &machine);

/// Marks a loop that runs at least once, and is to read ahead.
constexpr StringLiteral kPrefetchAttribute = "fly.prefetch";

/// Marks a read that is for such a loop's first turn, and is not staged for the whole block.
constexpr StringLiteral kFirstTurnAttribute = "fly.first_turn";

/// Makes such loops ask for the next turn's data from device memory at their barrier.
void prefetchReads(KernelOp kernel, const Machine &machine);
/// True for an index below the limit, though no compiler can tell. So a branch on it stays.
Value isBelowUnseen(Builder &builder, Value index, Value limit);

/// Lets a kernel start before the one ahead of it has ended, where the chip can.
void overlapLaunches(KernelOp kernel, const Machine &machine);

/// Folds, and removes dead and repeated ops. Upstream's canonicalisation is not run: some of its
/// patterns drop a rounding.
void cleanUp(Operation *root);

} // namespace fly
