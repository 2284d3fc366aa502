// Picks the narrowest instruction of a GPU that holds the codes of both operands.
//
// One step adds terms of all slots, so a weight's scale must last through a round of tiles. With
// smaller groups, scaling each step's sums would take longer than 16-bit floats do.
#pragma once

#include "Schedule/Contract/ProductShape.h"

namespace fly {

/// Sets the product's `narrowing`, and keeps the plans that suit it. Where no instruction fits, a
/// product of floats stays as it is, and one of integers is left with no plan.
void narrowForGpu(Product &product, TermPlans &plans);

} // namespace fly
