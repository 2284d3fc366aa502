#include "Schedule/Schedule.h"

#include "Analysis/Dependence.h"
#include "Schedule/Accesses.h"
#include "Schedule/Contract/Product.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

constexpr int64_t kShortReduction = 16;

/// Whether one waits for another, as in a softmax. As loops they would be a long chain of reads.
bool hasChainedReductions(MapOp map) {
  return llvm::any_of(map.getOps<ReduceOp>(), [&](ReduceOp first) {
    DenseSet<Value> later = dependentsOf(*map.getBody(), first.getResult());
    return llvm::any_of(map.getOps<ReduceOp>(),
                        [&](ReduceOp other) { return other != first && later.contains(other); });
  });
}

/// Whether lanes are better spent on the terms of the reductions than on the outputs.
bool prefersReduceSchedule(ScheduledKernel &kernel) {
  if (llvm::all_of(kernel.map.getOps<ReduceOp>(), [&](ReduceOp reduce) {
        return product(kernel.extentsOf(reduce)).range().high <= kShortReduction;
      }))
    return kernel.machine.isGpu() && hasChainedReductions(kernel.map);
  if (rowDimensionOf(kernel.map))
    return true;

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
  Accesses accesses = findAccesses(kernel, kernel.map.getRegion(), at, nullptr);
  return llvm::any_of(accesses.loads, [&](const Access &load) {
    bool inReduction =
        llvm::any_of(accesses.reduced, [&](int64_t id) { return load.offset.dependsOn(id); });
    return inReduction && std::abs(load.offset.coefficientOf(*innermost)) > 1;
  });
}

/// False if it is a product that has no schedule of its own.
bool trySchedule(ScheduledKernel &kernel) {
  Operation *section = sectionsOf(kernel.algorithm).front();
  if (llvm::any_of(extentsOf(section->getRegions().back()),
                   [&](Value extent) { return kernel.sizeOf(extent) == 0; })) {
    kernel.finish(0, 1);
  } else if (auto attend = dyn_cast<AttendOp>(section)) {
    scheduleAttention(kernel, attend);
  } else if (auto contract = dyn_cast<ContractOp>(section)) {
    if (contract.getPhase() == Phase::Group) {
      Groups(kernel, contract).scheduleSort();
      return true;
    }
    std::optional<Product> product = Product::of(kernel, contract);
    return product && (kernel.machine.isGpu() ? scheduleGpuProduct : scheduleCpuProduct)(*product);
  } else if (prefersReduceSchedule(kernel)) {
    scheduleReduce(kernel);
  } else {
    scheduleMap(kernel);
  }
  return true;
}

} // namespace

KernelOp scheduleSection(KernelOp kernel, const Machine &machine, const Siblings &siblings) {
  hoistReductions(kernel);
  ScheduledKernel scheduled(kernel, machine, siblings);
  if (!trySchedule(scheduled)) {
    scheduled.kernel.erase();
    expandContract(cast<ContractOp>(sectionsOf(kernel).front()));
    return scheduleSection(kernel, machine, siblings);
  }
  cleanUp(scheduled.kernel);
  return scheduled.kernel;
}

} // namespace fly
