// What a GPU's blocking is chosen from.
#pragma once

#include "Schedule/Blocking.h"
#include "Schedule/Contract/Product.h"

namespace fly {

/// By the size of their tiles.
using TermPlans = std::map<int64_t, TermPlan>;

/// It also settles whether the product is narrowed.
TermPlans possiblePlans(Product &product);
/// Gives the lanes of a run the order that is cheapest to decode.
TermPlan inCheapestOrder(Product &product, TermPlan plan, bool scalesRuns = false);

/// None if so few columns are better off with the lanes' own arithmetic.
SmallVector<const MatrixInstruction *> instructionsFor(Product &product, int64_t columns);

ProductShape shapeOf(Product &product, const TermPlans &plans);

} // namespace fly
