#pragma once

#include "Dialect/Fly.h"
#include "Target/Machine.h"

namespace fly {

struct ScheduledKernel;

/// Replaces a kernel's `fly.map` with vector code for the machine's threads.
void scheduleKernel(KernelOp kernel, const Machine &machine);

/// Neighbouring outputs side by side: a tile to a thread.
void scheduleMap(ScheduledKernel &kernel);

/// Neighbouring terms of a reduction side by side: an output to a group of threads.
void scheduleReduce(ScheduledKernel &kernel);

} // namespace fly
