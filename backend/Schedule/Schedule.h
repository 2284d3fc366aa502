#pragma once

#include "Dialect/Fly.h"
#include "Target/Machine.h"

namespace fly {

struct ScheduledKernel;
struct Siblings;
class Product;

/// Replaces a kernel's sections with vector code for the machine's threads.
void scheduleKernel(KernelOp kernel, const Machine &machine);

/// A copy beside the kernel, with just one of its sections.
KernelOp copyWithOnly(KernelOp kernel, size_t kept);
/// As `Siblings::rows`, for the section at a position.
int64_t siblingRows(KernelOp kernel, size_t position);

/// As `scheduleKernel`, for a kernel of one section. Gives the kernel that takes its place.
KernelOp scheduleSection(KernelOp kernel, const Machine &machine, const Siblings &siblings);

/// Neighbouring outputs side by side: a tile to a thread.
void scheduleMap(ScheduledKernel &kernel);

/// Neighbouring terms of a reduction side by side: an output to a group of threads.
void scheduleReduce(ScheduledKernel &kernel);

/// Weights decoded in registers, and multiplied by several activations there. Each does nothing,
/// and says so, if the terms do not tile.
bool scheduleCpuProduct(Product &product);
bool scheduleGpuProduct(Product &product);
/// The same with rows side by side. It does nothing unless that is how the weights are stored.
bool scheduleCpuStrips(Product &product);
/// The same with integer dot products. It does nothing unless the product is narrow, and both
/// operands are small integers with scales.
bool scheduleCpuDots(Product &product);

/// Throws unless it `suitsCpu`, or on a GPU `AttentionBlocking` has a choice for it.
void scheduleAttention(ScheduledKernel &kernel, AttendOp op);

} // namespace fly
