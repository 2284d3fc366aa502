#pragma once

#include "Dialect/Fly.h"
#include "Target/Machine.h"

namespace fly {

/// Refuses a kernel that is not one `fly.map` of loads, arithmetic, reductions and stores.
LogicalResult checkAlgorithm(KernelOp kernel);

/// Rewrites `select(c, f(a), f(b))` as `f(select(c, a, b))` where `c` depends on the position. A
/// decode that treats its planes one by one then has a single code that everything depends on.
void mergeSelects(KernelOp kernel);

/// Removes the checks, guards and signed corrections that known bits and ranges make needless.
void simplifyByFacts(KernelOp kernel);

/// Replaces each `fly.read_fields` with the widest reads that cover it, and a `fly.unpack`.
void mergeLoads(KernelOp kernel, const Machine &machine);

/// Replaces a lookup in a constant table with a few arithmetic ops, where they give the same table.
void applyDecodeIdioms(KernelOp kernel, const Machine &machine);

/// A loop of constant length with this attribute is to read that many turns ahead.
constexpr StringLiteral kPrefetchAttribute = "fly.prefetch";

/// Unrolls such loops, and keeps what the coming turns read from device memory in registers.
void prefetchReads(KernelOp kernel, const Machine &machine);

/// Folds, and removes dead and repeated ops. Upstream's canonicalisation is not run: some of its
/// patterns drop a rounding.
void cleanUp(Operation *root);

} // namespace fly
