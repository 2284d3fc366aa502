// Which ops Inductor computes as we promise to (docs/semantics.md).
#pragma once

#include "Dialect/Graph.h"

namespace fly::graph {

/// Whether the op's result need not be eager's bit for bit.
bool isApproximate(Operation *op);

/// Whether Inductor gives eager's result for any values that have one, roundings of floats aside.
bool isOrdinary(Operation *op);

} // namespace fly::graph
