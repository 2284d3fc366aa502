#include "ops/Running.h"

#include "Runtime/Compiler.h"
#include "Runtime/Error.h"
#include "Runtime/Regions.h"

namespace fly {
namespace {

using Digest = std::array<uint64_t, runtime::kDescriptionDigestLength / 8>;

auto &runners = runtime::lasting<runtime::OnceMap<Digest, std::unique_ptr<runtime::Runner>>>();

/// The elements from the first to the last one, gaps included.
int64_t spanOf(runtime::Integers sizes, runtime::Integers strides) {
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0)
      return 0;
    span += (sizes[dim] - 1) * strides[dim];
  }
  return span;
}

class TorchCall final : public runtime::Framework {
public:
  TorchCall(const runtime::Device &device, const Inputs &given, const Program::Operand *asViewed)
      : device(device), place(Place::of(device)), asViewed(asViewed), inputs(given.owners),
        layouts(given.layouts), buffers(given.owners.get_allocator()) {}

  void checkPlace(size_t input, bool isHostScalar) override {
    if (inputs[input]->is_cpu() ? device.isGpu() && !isHostScalar
                                : isHostScalar || Place::of(*inputs[input]) != place)
      runtime::refuse("input ", input, " is on the wrong device: the kernel needs it on ",
                      isHostScalar || !device.isGpu() ? "the CPU" : place.name());
  }

  void *allocate(size_t buffer, const runtime::ScalarType &type, runtime::Integers sizes,
                 runtime::Integers strides, bool isFirstResult) override {
    // Making it in that shape saves a view.
    if (isFirstResult && asViewed && asViewed->offset == 0 &&
        spanOf(asViewed->sizes, asViewed->strides) == spanOf(sizes, strides)) {
      isInShape = true;
      sizes = asViewed->sizes;
      strides = asViewed->strides;
    }
    buffers.resize(std::max(buffers.size(), buffer - inputs.size() + 1));
    return buffers[buffer - inputs.size()]
        .emplace(fly::allocate(place, type, sizes, strides))
        .data_ptr();
  }

  void release(size_t buffer) override { buffers[buffer - inputs.size()].reset(); }

  void yield(size_t buffer) override {
    if (asViewed && !results.empty())
      return;
    results.push_back(!asViewed || isInShape ? at(buffer)
                                             : viewOf(at(buffer), asViewed->sizes,
                                                      asViewed->strides, asViewed->offset));
  }

  void multiply(std::span<const runtime::Window> windows) override {
    std::vector<Tensor> views;
    for (const runtime::Window &window : windows)
      views.push_back(viewOf(at(window.buffer), window.sizes, window.strides,
                             startOf(window.buffer) + window.offset));
    fly::multiply(views);
  }

  runtime::Queue queue() override { return queueOf(device); }

  std::vector<Tensor> results;

private:
  const Tensor &at(size_t buffer) const {
    return buffer < inputs.size() ? *inputs[buffer] : *buffers[buffer - inputs.size()];
  }

  /// In elements, from the start of the buffer's tensor.
  int64_t startOf(size_t buffer) const {
    if (buffer >= inputs.size())
      return 0;
    const runtime::Tensor &part = layouts[buffer];
    return (static_cast<char *>(part.data) - static_cast<char *>(layoutOf(at(buffer)).data)) /
           part.type->bytes;
  }

  const runtime::Device &device;
  Place place;
  const Program::Operand *asViewed;
  bool isInShape = false;
  std::span<const Tensor *const> inputs;
  std::span<const runtime::Tensor> layouts;
  std::pmr::vector<std::optional<Tensor>> buffers;
};

} // namespace

Inputs::Inputs(CallMemory &memory, size_t count) : owners(&memory), layouts(&memory) {
  owners.reserve(count);
  layouts.reserve(count);
}

std::vector<Tensor> run(runtime::Runner &runner, const Inputs &inputs, runtime::Integers numbers,
                        const Program::Operand *asViewed) {
  TorchCall call(runner.device, inputs, asViewed);
  runner.run(inputs.layouts, numbers, call);
  return std::move(call.results);
}

std::vector<Tensor> run(runtime::Runner &runner, std::span<const Tensor> inputs,
                        runtime::Integers numbers) {
  CallMemory memory;
  Inputs whole(memory, inputs.size());
  for (const Tensor &input : inputs)
    whole.add(input, layoutOf(input));
  return run(runner, whole, numbers);
}

runtime::Runner &runnerOf(std::string_view description) {
  Digest digest = {};
  description.copy(reinterpret_cast<char *>(digest.data()), sizeof(digest));
  return *runners.get(digest, [&] {
    runtime::Regions &regions = runtime::Compiler::get().regions();
    auto [gpu, sizeCount, integerCount] = regions.signatureOf(description);
    runtime::Device &device = runtime::Device::get(gpu ? gpuRuntime() : "cpu", gpu.value_or(0));
    auto build = [&regions, &device, text = std::string(description)](
                     std::span<const runtime::Tensor> inputs, runtime::Integers sizes) {
      return regions.build(text, device.target(), inputs, sizes);
    };
    return std::make_unique<runtime::Runner>(build, sizeCount, integerCount, device);
  });
}

} // namespace fly
