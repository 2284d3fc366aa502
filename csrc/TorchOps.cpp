// The private ops that a compiled graph calls. All take a region's description, its tensors and
// its integers. A list costs about a microsecond, so the common cases have ops without any:
//
//   fly::_run3(description, a, b, c) -> Tensor
//   fly::_run3_sized(description, a, b, c, numbers) -> Tensor
//   fly::_run(description, tensors, numbers) -> Tensor[]
#include "Driver/RegionRunner.h"
#include "Torch.h"

namespace fly {
namespace {

constexpr size_t kMaxFixedTensors = 8;

using Tensors = SmallVector<abi::StackValue, kMaxFixedTensors>;

// NOLINTNEXTLINE(performance-no-int-to-ptr)
abi::Handle toHandle(abi::StackValue value) { return reinterpret_cast<abi::Handle>(value); }

/// One call, which owns what the dispatcher passed and what it has not yet returned.
class Call {
public:
  explicit Call(abi::StackValue description) : description(toHandle(description)) {}
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;
  ~Call() {
    torch.torch_delete_string(description);
    for (abi::StackValue tensor : llvm::concat<abi::StackValue>(inputs, outputs, scratch))
      torch.aoti_torch_delete_tensor_object(toHandle(tensor));
  }

  template <typename T>
  void takeList(abi::StackValue list, SmallVectorImpl<T> &items) {
    size_t size = 0;
    torch.torch_list_size(toHandle(list), &size);
    for (size_t position = 0; position < size; ++position) {
      abi::StackValue item = 0;
      torch.torch_list_get_item(toHandle(list), position, &item);
      items.push_back(static_cast<T>(item));
    }
    torch.torch_delete_list(toHandle(list));
  }

  void run() {
    const char *text = nullptr;
    size_t length = 0;
    torch.torch_string_c_str(description, &text);
    torch.torch_string_length(description, &length);
    run(RegionRunner::get({text, length}, torch.gpuRuntime), inputs, outputs);
  }

  const Torch &torch = Torch::get();
  abi::Handle description;
  Tensors inputs, outputs;
  SmallVector<int64_t> numbers;

private:
  static int32_t deviceIndex(const RegionGraph &region) {
    return region.onGpu ? static_cast<int32_t>(region.deviceIndex) : -1;
  }

  /// Appends what it allocates to `results`.
  void run(RegionRunner &runner, const Tensors &tensors, Tensors &results) {
    const RegionGraph &region = runner.region;
    auto views = llvm::map_to_vector<kMaxFixedTensors>(
        tensors, [&](abi::StackValue tensor) { return torch.view(toHandle(tensor)); });
    if (views.size() != region.inputs.size())
      fail("the kernel takes {0} tensors, but got {1}", region.inputs.size(), views.size());
    for (auto [position, tensor] : llvm::enumerate(tensors))
      checkDevice(runner, position, toHandle(tensor));

    std::shared_ptr<const LaunchPlan> plan = runner.plan(views, numbers);
    if (plan->unfused) {
      runUnfused(runner, *plan);
      return;
    }
    SmallVector<void *, 2> addresses;
    for (auto [output, strides] : llvm::zip_equal(region.outputs, plan->outputStrides))
      addresses.push_back(
          allocate(region, *region.nodes[output.node].dtype, plan->outputSizes, strides, results));
    runner.launch(*plan, views, addresses, numbers,
                  region.onGpu ? torch.gpuQueue(deviceIndex(region)) : Torch::hostQueue());
  }

  void runUnfused(RegionRunner &runner, const LaunchPlan &plan) {
    const UnfusedProduct &parts = *runner.parts;
    auto inputsOf = [&](const RegionPart &part) {
      return llvm::map_to_vector<kMaxFixedTensors>(part.inputs, [&](size_t position) {
        return position < inputs.size() ? inputs[position] : scratch.back();
      });
    };
    run(*runner.decode, inputsOf(parts.decode), scratch);
    auto operands = llvm::map_to_vector(parts.operands, [&](std::optional<size_t> position) {
      return toHandle(position ? inputs[*position] : scratch.front());
    });
    Tensors &owner = parts.epilogue ? scratch : outputs;
    allocate(runner.region, *runner.region.product()->dtype, plan.outputSizes,
             plan.outputStrides.front(), owner);
    torch.multiply(runner.region.onGpu, toHandle(owner.back()), operands);
    if (parts.epilogue)
      run(*runner.epilogue, inputsOf(*parts.epilogue), outputs);
  }

  void checkDevice(const RegionRunner &runner, size_t position, abi::Handle tensor) const {
    int32_t type = 0, index = 0;
    torch.aoti_torch_get_device_type(tensor, &type);
    torch.aoti_torch_get_device_index(tensor, &index);
    if (!runner.region.onGpu || runner.isHostScalar(position)) {
      if (type != torch.cpuDevice)
        fail("input {0} is on the wrong device: the kernel needs it on the CPU", position);
    } else if (type != torch.gpuDevice || index != deviceIndex(runner.region)) {
      fail("input {0} is on the wrong device: the kernel needs it on cuda:{1}", position,
           deviceIndex(runner.region));
    }
  }

  void *allocate(const RegionGraph &region, const DType &dtype, ArrayRef<int64_t> sizes,
                 ArrayRef<int64_t> strides, Tensors &owner) const {
    abi::Handle tensor = nullptr;
    if (torch.aoti_torch_empty_strided(
            std::ssize(sizes), sizes.data(), strides.data(), torch.codeOf(dtype),
            region.onGpu ? torch.gpuDevice : torch.cpuDevice, deviceIndex(region), &tensor) != 0)
      fail("out of memory: torch could not allocate an output of {0}{1}", dtype.name,
           formatShape(sizes));
    owner.push_back(reinterpret_cast<abi::StackValue>(tensor));
    void *data = nullptr;
    Torch::check(torch.aoti_torch_get_data_ptr(tensor, &data), "reading an output's address");
    return data;
  }

  /// The decoded weights of an unfused product, and then the product before its epilogue.
  Tensors scratch;
};

template <bool HasNumbers>
void runFixed(abi::StackValue *stack, uint64_t argumentCount, uint64_t /*resultCount*/) {
  Call call(stack[0]);
  call.inputs.assign(stack + 1, stack + argumentCount - (HasNumbers ? 1 : 0));
  if (HasNumbers)
    call.takeList(stack[argumentCount - 1], call.numbers);
  call.run();
  stack[0] = call.outputs.pop_back_val();
}

void runGeneral(abi::StackValue *stack, uint64_t /*argumentCount*/, uint64_t /*resultCount*/) {
  Call call(stack[0]);
  call.takeList(stack[1], call.inputs);
  call.takeList(stack[2], call.numbers);
  call.run();
  abi::Handle list = nullptr;
  Torch::check(call.torch.torch_new_list_reserve_size(call.outputs.size(), &list), "making a list");
  for (abi::StackValue output : std::exchange(call.outputs, {}))
    call.torch.torch_list_push_back(list, output);
  stack[0] = reinterpret_cast<abi::StackValue>(list);
}

} // namespace

void registerTorchOps() {
  const Torch &torch = Torch::get();
  abi::Handle schemas = nullptr, kernels = nullptr;
  Torch::check(torch.aoti_torch_library_init_fragment("fly", "fly_torch", 0, &schemas) |
                   torch.aoti_torch_library_init_impl("fly", "CompositeExplicitAutograd",
                                                      "fly_torch", 0, &kernels),
               "opening the op namespace 'fly'");
  auto define = [&](const std::string &name, const std::string &rest, abi::BoxedKernel *kernel) {
    std::string schema = name + "(str description" + rest;
    Torch::check(torch.aoti_torch_library_def(schemas, schema.c_str()), "defining " + schema);
    Torch::check(torch.torch_library_impl(kernels, name.c_str(), kernel, abi::kVersion),
                 "registering " + name);
  };
  // `int[]` would make Dynamo recompile for each value.
  define("_run", ", Tensor[] tensors, SymInt[] numbers) -> Tensor[]", runGeneral);
  std::string tensors;
  for (size_t count = 1; count <= kMaxFixedTensors; ++count) {
    tensors += ", Tensor tensor" + std::to_string(count);
    std::string name = "_run" + std::to_string(count);
    define(name, tensors + ") -> Tensor", runFixed<false>);
    define(name + "_sized", tensors + ", SymInt[] numbers) -> Tensor", runFixed<true>);
  }
}

} // namespace fly
