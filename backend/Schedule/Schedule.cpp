#include "Schedule/Schedule.h"

#include "Schedule/Accesses.h"
#include "Schedule/Product.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

constexpr int64_t kShortReduction = 16;

/// Whether lanes are better spent on the terms of the reductions than on the outputs.
bool prefersReduceSchedule(ScheduledKernel &kernel) {
  if (llvm::all_of(kernel.map.getOps<ReduceOp>(), [&](ReduceOp reduce) {
        return product(kernel.extentsOf(reduce)).range().high <= kShortReduction;
      }))
    return false;

  Indices extents = kernel.extentsOf(kernel.map), at;
  std::optional<int64_t> innermost;
  for (const IndexExpr &extent : extents) {
    int64_t id = kernel.context.newVariable();
    at.push_back(IndexExpr::counter(id, extent));
    if (extent != 1)
      innermost = id;
  }
  // Outputs side by side need enough of them, and neighbours in memory to read.
  int64_t enough = kernel.machine.isGpu() ? 1 << 16 : kernel.machine.minLanes;
  if (!innermost || product(extents).range().high < enough)
    return true;
  Accesses accesses = findAccesses(kernel, kernel.map, at, nullptr);
  return llvm::any_of(accesses.loads, [&](const Access &load) {
    bool inReduction =
        llvm::any_of(accesses.reduced, [&](int64_t id) { return load.offset.dependsOn(id); });
    return inReduction && std::abs(load.offset.coefficientOf(*innermost)) > 1;
  });
}

void chooseSchedule(ScheduledKernel &kernel) {
  if (product(kernel.extentsOf(kernel.map)) == 0) {
    kernel.finish(0, 1);
    return;
  }
  std::optional<Product> matrices = Product::find(kernel);
  if (matrices && (kernel.machine.isGpu() ? scheduleGpuProduct : scheduleCpuProduct)(*matrices))
    return;
  if (prefersReduceSchedule(kernel))
    scheduleReduce(kernel);
  else
    scheduleMap(kernel);
}

} // namespace

void scheduleKernel(KernelOp kernel, const Machine &machine) {
  ScheduledKernel scheduled(kernel, machine);
  chooseSchedule(scheduled);
  cleanUp(scheduled.kernel);
}

} // namespace fly
