// Activations in device memory, in the very bytes that waves read from shared memory.
//
// A round is one tile of terms for each slot. Rounds lie by panel of columns, so a block copies one
// in a single piece. A last round of zeros stands in for all beyond the terms. After the panels
// come the statistics of their columns, and then the flags of the product's streams.
#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

constexpr int64_t kFlagBytes = 4;

/// Of a panel, with the one of zeros.
int64_t roundsOf(const TermPlan &plan, const MatrixUnit &unit);
/// Likewise, and with its statistics.
int64_t bytesOfColumn(const Product &product, const TermPlan &plan, const MatrixUnit &unit);
/// Tells the product's statistics where they are staged.
void placeStatistics(Product &product, const TermPlan &plan, const MatrixUnit &unit);

/// Its offset in the staged activations.
Value flagOf(Product &product, const TermPlan &plan, const MatrixUnit &unit,
             const IndexExpr &stream);

/// The launch that writes them, and clears the flags.
void scheduleStaging(Product &product, const TermPlan &plan, const MatrixInstruction &instruction);

} // namespace fly
