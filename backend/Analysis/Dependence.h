// Which values of a kernel-level block change with one of its indices.
#pragma once

#include "Dialect/Fly.h"

namespace fly {

/// The sources, and the results of the block's ops that are computed from any of them.
DenseSet<Value> dependentsOf(Block &block, ValueRange sources);

/// What the block works out from its reductions without `indices`, where the rest of it takes over.
/// For a norm that is the factor of a row.
SmallVector<Value> statisticsOf(Block &block, ValueRange indices);

/// The innermost dimension of a map, if the map has reductions and none of them changes along it.
/// A norm is such a map: each of its rows needs them once.
std::optional<unsigned> rowDimensionOf(MapOp map);

} // namespace fly
