// The op that an ahead-of-time package calls. Packages outlive releases, so neither its schema nor
// the meaning of its arguments may change: a change is a new op beside it.
#include "Runtime/Error.h"
#include "ops/Running.h"

#include <algorithm>

namespace fly {
namespace {

// `tensors` are the inputs and then the executable's bytes, which as a string would be copied in
// every call. `numbers` end with the GPU that was traced, or -1. So no list is ever empty, which
// AOTInductor could not pass.
constexpr const char *kSchema =
    "_launch_v1(str digest, Tensor[] tensors, SymInt[] numbers) -> Tensor[]";

/// The magic, the version and the checksum.
constexpr size_t kHeaderBytes = 20;

using Key = std::pair<std::string, const runtime::Device *>;

auto &packagedRunners = runtime::lasting<runtime::OnceMap<Key, std::unique_ptr<runtime::Runner>>>();

std::string_view bytesOf(const Tensor &executable) {
  if (!executable.is_cpu() || !executable.is_contiguous() ||
      executable.scalar_type() != torch::headeronly::ScalarType::Byte)
    runtime::refuse("the compiled kernels must be contiguous bytes on the CPU");
  return {static_cast<const char *>(executable.data_ptr()),
          static_cast<size_t>(executable.numel())};
}

/// A package may be loaded on another GPU than it was traced on.
runtime::Device &deviceFor(std::span<const Tensor> inputs, int64_t tracedGpu) {
  if (tracedGpu < 0)
    return runtime::Device::get("cpu", 0);
  auto onGpu = std::ranges::find_if_not(inputs, &Tensor::is_cpu);
  return onGpu != inputs.end() ? Place::of(*onGpu).device()
                               : runtime::Device::get(gpuRuntime(), static_cast<int>(tracedGpu));
}

/// Whether there were any. A package has kernels only for the alignments that were traced.
bool replaceMisaligned(std::span<Tensor> inputs) {
  bool found = false;
  for (Tensor &input : inputs) {
    if (runtime::alignmentOf(input.data_ptr()) == runtime::kFullAlignment)
      continue;
    AtenTensorHandle copy = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_clone_preserve_strides(input.get(), &copy));
    input = Tensor(copy);
    found = true;
  }
  return found;
}

void launch(StableIValue *stack, uint64_t /*argumentCount*/, uint64_t /*resultCount*/) {
  auto digest = to<std::string>(stack[0]);
  auto tensors = to<std::vector<Tensor>>(stack[1]);
  auto allNumbers = to<std::vector<int64_t>>(stack[2]);
  if (tensors.empty() || allNumbers.empty())
    runtime::refuse("fly::_launch_v1 needs an executable and a device");
  std::string_view bytes = bytesOf(tensors.back());
  std::span inputs(tensors.data(), tensors.size() - 1);
  runtime::Integers numbers(allNumbers.data(), allNumbers.size() - 1);

  runtime::Device &device = deviceFor(inputs, allNumbers.back());
  runtime::Runner &runner =
      *packagedRunners.get({digest.append(bytes.substr(0, kHeaderBytes)), &device}, [&] {
        return std::make_unique<runtime::Runner>(runtime::deserialize(bytes), device);
      });
  try {
    stack[0] = from(run(runner, inputs, numbers));
  } catch (const runtime::NoPlan &) {
    if (!replaceMisaligned(inputs))
      throw;
    stack[0] = from(run(runner, inputs, numbers));
  }
}

} // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fly, library) { library.def(kSchema); }

STABLE_TORCH_LIBRARY_IMPL(fly, CompositeExplicitAutograd, library) {
  library.impl("_launch_v1", launch);
}

} // namespace fly
