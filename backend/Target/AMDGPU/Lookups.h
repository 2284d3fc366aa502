// Lookups that need no byte permutes. Each gives null for a table that it does not suit.
#pragma once

#include "Target/GpuTarget.h"

namespace fly {

/// With the chip's conversion instructions, if one gives the table.
Value lookUpByConversion(Builder &builder, LookupOp lookup, const GpuTarget &target);

/// For a lookup `across_wave`: each lane holds one entry, and fetches others from their lanes.
Value lookUpAcrossWave(Builder &builder, LookupOp lookup, Value thread);

} // namespace fly
