#include "Running.h"

namespace fly {
namespace {

int32_t deviceIndex(const RegionGraph &region) {
  return region.onGpu ? static_cast<int32_t>(region.deviceIndex) : -1;
}

void checkDevice(const RegionRunner &runner, size_t position, abi::Handle tensor) {
  const Torch &torch = Torch::get();
  auto [type, index] = torch.deviceOf(tensor);
  if (!runner.region.onGpu || runner.isHostScalar(position)) {
    if (type != torch.cpuDevice)
      fail("input {0} is on the wrong device: the kernel needs it on the CPU", position);
  } else if (type != torch.gpuDevice || index != deviceIndex(runner.region)) {
    fail("input {0} is on the wrong device: the kernel needs it on cuda:{1}", position,
         deviceIndex(runner.region));
  }
}

void *allocate(const RegionGraph &region, const DType &dtype, ArrayRef<int64_t> sizes,
               ArrayRef<int64_t> strides, OwnedTensors &owner) {
  const Torch &torch = Torch::get();
  abi::Handle tensor = nullptr;
  if (torch.aoti_torch_empty_strided(
          std::ssize(sizes), sizes.data(), strides.data(), torch.codeOf(dtype),
          region.onGpu ? torch.gpuDevice : torch.cpuDevice, deviceIndex(region), &tensor) != 0)
    fail("out of memory: torch could not allocate an output of {0}{1}", dtype.name,
         formatShape(sizes));
  owner.push_back(tensor);
  void *data = nullptr;
  Torch::check(torch.aoti_torch_get_data_ptr(tensor, &data), "reading an output's address");
  return data;
}

void runUnfused(RegionRunner &runner, const LaunchPlan &plan, ArrayRef<abi::Handle> inputs,
                ArrayRef<int64_t> numbers, OwnedTensors &results) {
  const UnfusedProduct &parts = *runner.parts;
  // The decoded weights, and then the product before its epilogue.
  OwnedTensors scratch;
  auto inputsOf = [&](const RegionPart &part) {
    return llvm::map_to_vector<8>(part.inputs, [&](size_t position) {
      return position < inputs.size() ? inputs[position] : scratch.back();
    });
  };
  runRegion(*runner.decode, inputsOf(parts.decode), numbers, scratch);
  auto operands = llvm::map_to_vector(parts.operands, [&](std::optional<size_t> position) {
    return position ? inputs[*position] : scratch.front();
  });
  OwnedTensors &owner = parts.epilogue ? scratch : results;
  allocate(runner.region, *runner.region.product()->dtype, plan.outputSizes,
           plan.outputStrides.front(), owner);
  Torch::get().multiply(runner.region.onGpu, owner.back(), operands);
  if (parts.epilogue)
    runRegion(*runner.epilogue, inputsOf(*parts.epilogue), numbers, results);
}

} // namespace

abi::StackValue OwnedTensors::releaseAsList() {
  abi::Handle list = nullptr;
  Torch::check(torch.torch_new_list_reserve_size(size(), &list), "making a list");
  for (abi::Handle tensor : *this)
    torch.torch_list_push_back(list, toStackValue(tensor));
  clear();
  return toStackValue(list);
}

void runRegion(RegionRunner &runner, ArrayRef<abi::Handle> inputs, ArrayRef<int64_t> numbers,
               OwnedTensors &results) {
  const Torch &torch = Torch::get();
  const RegionGraph &region = runner.region;
  auto views = llvm::map_to_vector<8>(inputs, [&](abi::Handle each) { return torch.view(each); });
  if (views.size() != region.inputs.size())
    fail("the kernel takes {0} tensors, but got {1}", region.inputs.size(), views.size());
  for (auto [position, tensor] : llvm::enumerate(inputs))
    checkDevice(runner, position, tensor);

  std::shared_ptr<const LaunchPlan> plan = runner.plan(views, numbers);
  if (plan->unfused) {
    runUnfused(runner, *plan, inputs, numbers, results);
    return;
  }
  SmallVector<void *, 2> addresses;
  for (auto [output, strides] : llvm::zip_equal(region.outputs, plan->outputStrides))
    addresses.push_back(
        allocate(region, *region.nodes[output.node].dtype, plan->outputSizes, strides, results));
  runner.launch(*plan, views, addresses, numbers,
                region.onGpu ? torch.gpuQueue(deviceIndex(region)) : Torch::hostQueue());
}

} // namespace fly
