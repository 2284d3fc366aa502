// The private ops that a compiled graph calls. All take a region's description, its tensors and
// its integers. A list costs about a microsecond, so the common cases have ops without any:
//
//   fly::_run3(description, a, b, c) -> Tensor
//   fly::_run3_sized(description, a, b, c, numbers) -> Tensor
//   fly::_run(description, tensors, numbers) -> Tensor[]
#include "Ops.h"
#include "Running.h"

namespace fly {
namespace {

constexpr size_t kMaxFixedTensors = 8;

/// One call, which owns what the dispatcher passed and what it has not yet returned.
struct Call {
  explicit Call(abi::StackValue description) : description(toHandle(description)) {}
  ~Call() { torch.torch_delete_string(description); }

  void addInput(abi::StackValue tensor) { inputs.push_back(toHandle(tensor)); }

  void takeNumbers(abi::StackValue list) {
    torch.takeList(list, [&](abi::StackValue number) { numbers.push_back(number); });
  }

  void run() {
    runRegion(RegionRunner::get(torch.textOf(description), torch.gpuRuntime), inputs, numbers,
              outputs);
  }

  const Torch &torch = Torch::get();
  abi::Handle description;
  OwnedTensors inputs, outputs;
  SmallVector<int64_t> numbers;
};

template <bool HasNumbers>
void runFixed(abi::StackValue *stack, uint64_t argumentCount, uint64_t /*resultCount*/) {
  Call call(stack[0]);
  for (abi::StackValue tensor : ArrayRef(stack + 1, argumentCount - (HasNumbers ? 2 : 1)))
    call.addInput(tensor);
  if (HasNumbers)
    call.takeNumbers(stack[argumentCount - 1]);
  call.run();
  stack[0] = toStackValue(call.outputs.pop_back_val());
}

void runGeneral(abi::StackValue *stack, uint64_t /*argumentCount*/, uint64_t /*resultCount*/) {
  Call call(stack[0]);
  call.torch.takeList(stack[1], [&](abi::StackValue tensor) { call.addInput(tensor); });
  call.takeNumbers(stack[2]);
  call.run();
  stack[0] = call.outputs.releaseAsList();
}

} // namespace

void registerRegionOps() {
  const Torch &torch = Torch::get();
  // `int[]` would make Dynamo recompile for each value.
  torch.define("_run", "(str description, Tensor[] tensors, SymInt[] numbers) -> Tensor[]",
               runGeneral);
  std::string arguments = "(str description";
  for (size_t count = 1; count <= kMaxFixedTensors; ++count) {
    arguments += ", Tensor tensor" + std::to_string(count);
    std::string name = "_run" + std::to_string(count);
    torch.define(name, arguments + ") -> Tensor", runFixed<false>);
    torch.define(name + "_sized", arguments + ", SymInt[] numbers) -> Tensor", runFixed<true>);
  }
}

} // namespace fly
