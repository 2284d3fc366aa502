#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

/// Whether it is a scalar, or has a value for each channel as a bias does.
bool isSmall(Value tensor);

/// Has a kernel work out those of its small inputs that take a few cheap ops, as `1 + weight` does.
/// Each would otherwise cost a launch.
void inlineSmallInputs(const Dataflow &dataflow, Group &kernel);

} // namespace fly::graph
