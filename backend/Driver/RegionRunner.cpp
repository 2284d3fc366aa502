#include "Driver/RegionRunner.h"

#include "Driver/Targets.h"
#include "Support/Digest.h"
#include "Support/ForkSafeMutex.h"

namespace fly {
namespace {

constexpr size_t kMaxPlans = 1024;

/// Guards every runner's tables. It is not held while compiling.
std::scoped_lock<std::mutex> lockTables() {
  return std::scoped_lock(forkSafeMutex<RegionRunner>());
}

} // namespace

RegionRunner::RegionRunner(RegionGraph graph, StringRef gpuRuntime)
    : region(std::move(graph)), runtime(region.onGpu ? gpuRuntime : "cpu"), specializer(region) {
  if (!region.product())
    return;
  parts.emplace(region);
  decode.reset(new RegionRunner(parts->decode.region, gpuRuntime));
  if (parts->epilogue)
    epilogue.reset(new RegionRunner(parts->epilogue->region, gpuRuntime));
}

RegionRunner &RegionRunner::get(StringRef description, StringRef gpuRuntime) {
  static auto &runners = *new llvm::StringMap<std::unique_ptr<RegionRunner>>;
  auto lock = lockTables();
  std::unique_ptr<RegionRunner> &runner = runners[description.take_front(kDigestLength)];
  if (!runner) {
    StringRef text = description.substr(kDigestLength);
    if (!description.starts_with(digest(text)))
      fail("a kernel's description is damaged; delete Inductor's cache");
    runner.reset(new RegionRunner(RegionGraph::parse(text), gpuRuntime));
  }
  return *runner;
}

std::shared_ptr<const LaunchPlan> RegionRunner::plan(ArrayRef<TensorView> inputs,
                                                     ArrayRef<int64_t> numbers) {
  if (std::ssize(numbers) != region.symbolCount + region.integerCount)
    fail("the kernel takes {0} integers, but got {1}", region.symbolCount + region.integerCount,
         numbers.size());
  ArrayRef<int64_t> sizes = numbers.take_front(region.symbolCount);
  SmallVector<int64_t, 64> facts(sizes);
  for (const TensorView &input : inputs) {
    facts.append(
        {reinterpret_cast<intptr_t>(input.dtype), input.alignment(), std::ssize(input.sizes)});
    llvm::append_range(facts, input.sizes);
    llvm::append_range(facts, input.strides);
  }
  StringRef key(reinterpret_cast<const char *>(facts.data()), facts.size_in_bytes());
  {
    auto lock = lockTables();
    if (std::shared_ptr<const LaunchPlan> known = plans.lookup(key))
      return known;
  }
  auto result = std::make_shared<const LaunchPlan>(makePlan(inputs, sizes));
  auto lock = lockTables();
  if (plans.size() >= kMaxPlans)
    plans.clear();
  return plans[key] = result;
}

LaunchPlan RegionRunner::makePlan(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) {
  LaunchPlan plan;
  plan.outputSizes = evaluateShape(region.nodes[region.outputs.front().node].shape, sizes);
  for (const RegionOutput &output : region.outputs) {
    SmallVector<int64_t> &strides = plan.outputStrides.emplace_back(output.order.size());
    int64_t stride = 1;
    for (int64_t dim : llvm::reverse(output.order)) {
      strides[dim] = stride;
      stride *= std::max<int64_t>(plan.outputSizes[dim], 1);
    }
  }
  if (llvm::is_contained(plan.outputSizes, 0))
    return plan;

  Specialization specialization;
  {
    auto lock = lockTables();
    specialization = specializer.specialize(inputs, sizes);
    plan.kernel = kernels[specialization];
  }
  if (!plan.kernel) {
    Device &device = getDevice(runtime, static_cast<int>(region.deviceIndex));
    plan.unfused = prefersUnfused(region, specialization, createTarget(device.chip())->machine);
    if (plan.unfused)
      return plan;
    plan.kernel = &loadKernel(importKernel(region, specialization), device, device.chip());
    auto lock = lockTables();
    kernels[specialization] = plan.kernel;
  }
  plan.sizeArguments = specialization.sizeArguments(inputs, sizes);
  return plan;
}

void RegionRunner::launch(const LaunchPlan &plan, ArrayRef<TensorView> inputs,
                          ArrayRef<void *> outputs, ArrayRef<int64_t> numbers, Queue queue) const {
  if (!plan.kernel)
    return;
  SmallVector<int64_t, 16> arguments, hostScalars;
  for (auto [position, input] : llvm::enumerate(inputs)) {
    if (isHostScalar(position))
      std::memcpy(&hostScalars.emplace_back(0), input.data, input.dtype->bytes);
    else
      arguments.push_back(reinterpret_cast<intptr_t>(input.data));
  }
  for (void *output : outputs) {
    if (TensorView{.data = output}.alignment() < TensorView::kFullAlignment)
      fail("the allocator gave memory that is not aligned to 16 bytes");
    arguments.push_back(reinterpret_cast<intptr_t>(output));
  }
  arguments.append(plan.sizeArguments);
  llvm::append_range(arguments, numbers.drop_front(region.symbolCount));
  arguments.append(hostScalars);
  plan.kernel->launch(arguments, plan.sizeArguments, queue);
}

} // namespace fly
