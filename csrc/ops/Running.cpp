#include "ops/Running.h"

#include "Runtime/Compiler.h"
#include "Runtime/Error.h"
#include "Runtime/Regions.h"

namespace fly {
namespace {

using Digest = std::array<uint64_t, runtime::kDescriptionDigestLength / 8>;

auto &runners = runtime::lasting<runtime::OnceMap<Digest, std::unique_ptr<runtime::Runner>>>();

class TorchCall final : public runtime::Framework {
public:
  TorchCall(const runtime::Device &device, std::span<const Tensor> inputs)
      : device(device), place(Place::of(device)), inputs(inputs) {}

  void checkPlace(size_t input, bool isHostScalar) override {
    if (isHostScalar ? !inputs[input].is_cpu() : Place::of(inputs[input]) != place)
      runtime::refuse("input ", input, " is on the wrong device: the kernel needs it on ",
                      isHostScalar || !device.isGpu() ? "the CPU" : place.name());
  }

  void *allocate(size_t buffer, const runtime::ScalarType &type, runtime::Integers sizes,
                 runtime::Integers strides) override {
    buffers.resize(std::max(buffers.size(), buffer - inputs.size() + 1));
    return buffers[buffer - inputs.size()]
        .emplace(fly::allocate(place, type, sizes, strides))
        .data_ptr();
  }

  void release(size_t buffer) override { buffers[buffer - inputs.size()].reset(); }
  void yield(size_t buffer) override { results.push_back(at(buffer)); }

  void multiply(std::span<const runtime::Window> windows) override {
    std::vector<Tensor> views;
    for (const runtime::Window &window : windows)
      views.push_back(viewOf(at(window.buffer), window.sizes, window.strides, window.offset));
    fly::multiply(views);
  }

  runtime::Queue queue() override { return queueOf(device); }

  std::vector<Tensor> results;

private:
  const Tensor &at(size_t buffer) const {
    return buffer < inputs.size() ? inputs[buffer] : *buffers[buffer - inputs.size()];
  }

  const runtime::Device &device;
  Place place;
  std::span<const Tensor> inputs;
  std::vector<std::optional<Tensor>> buffers;
};

} // namespace

std::vector<Tensor> run(runtime::Runner &runner, std::span<const Tensor> inputs,
                        runtime::Integers numbers) {
  std::vector<runtime::Tensor> layouts;
  layouts.reserve(inputs.size());
  for (const Tensor &input : inputs)
    layouts.push_back(layoutOf(input));
  TorchCall call(runner.device, inputs);
  runner.run(layouts, numbers, call);
  return std::move(call.results);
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
