#include "ops/Torch.h"

#include "Runtime/Library.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <atomic>

namespace fly {
namespace {

using runtime::refuse;
using torch::headeronly::ScalarType;

std::atomic<Interpreter *> attached = nullptr;

// NOLINTBEGIN(bugprone-throwing-static-initialization): they only read torch's constants.
const int32_t kCpu = aoti_torch_device_type_cpu(), kGpu = aoti_torch_device_type_cuda();

/// Torch's codes, in the order of `runtime::ScalarType::all`.
const std::vector<int32_t> kTypeCodes = [] {
  using enum ScalarType;
  std::vector<int32_t> codes;
  for (ScalarType type : {Bool, Byte, UInt16, UInt32, UInt64, Char, Short, Int, Long, Half,
                          BFloat16, Float, Double, Float8_e4m3fn, Float8_e4m3fnuz, Float8_e5m2,
                          Float8_e5m2fnuz, Float8_e8m0fnu, Float4_e2m1fn_x2})
    codes.push_back(to<int32_t>(from(type)));
  return codes;
}();
// NOLINTEND(bugprone-throwing-static-initialization)

const runtime::ScalarType &typeOfCode(int32_t code) {
  auto known = std::ranges::find(kTypeCodes, code);
  if (known == kTypeCodes.end())
    refuse("expected bool, an integer or a real float, but got a dtype that fly-torch does not "
           "support");
  return runtime::ScalarType::all()[known - kTypeCodes.begin()];
}

struct Products {
  decltype(&aoti_torch_cpu_mm_out) mm = aoti_torch_cpu_mm_out, bmm = aoti_torch_cpu_bmm_out;
  decltype(&aoti_torch_cpu_addmm_out) addmm = aoti_torch_cpu_addmm_out;
};

/// What only torch's GPU library has. Linking it would tie a build to CUDA or to ROCm.
struct GpuLibrary {
  GpuLibrary() {
    std::optional<runtime::Library> library = runtime::Library::findLoaded("libtorch_hip.so");
    name = library ? "hip" : "cuda";
    if (!library)
      library = runtime::Library::findLoaded("libtorch_cuda.so");
    if (!library)
      refuse("this build of torch has no GPU support");
    library->bind(currentStream, "aoti_torch_get_current_cuda_stream");
    library->bind(products.mm, "aoti_torch_cuda_mm_out");
    library->bind(products.bmm, "aoti_torch_cuda_bmm_out");
    library->bind(products.addmm, "aoti_torch_cuda_addmm_out");
  }

  static const GpuLibrary &get() {
    static const GpuLibrary kLibrary;
    return kLibrary;
  }

  std::string_view name;
  AOTITorchError (*currentStream)(int32_t device, void **stream) = nullptr;
  Products products;
};

void parallelFor(int64_t count, int64_t grain, ParallelFunc body, void *context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, body, context));
}

} // namespace

Interpreter *interpreter() { return attached; }

void callPython(std::string_view library, std::string_view op, StableIValue *stack) {
  if (!interpreter())
    refuse("fly::", op, " has its derivatives in Python: import fly_torch");
  std::string name = runtime::concatenate(library, "::", op);
  AOTITorchError status = torch_call_dispatcher(name.c_str(), "", stack, TORCH_ABI_VERSION);
  if (std::exception_ptr error = interpreter()->takeError())
    std::rethrow_exception(error);
  if (status != TORCH_SUCCESS)
    refuse("torch failed in ", name);
}

Place Place::of(const Tensor &tensor) {
  Place place = {};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &place.type));
  place.index = place.type == kCpu ? -1 : tensor.get_device_index();
  return place;
}

Place Place::of(const runtime::Device &device) {
  return device.isGpu() ? Place{kGpu, device.ordinal} : Place{kCpu, -1};
}

std::string Place::name() const {
  if (type != kCpu && type != kGpu)
    refuse("expected tensors on a CPU or a GPU, but got another device");
  return type == kCpu ? "cpu" : "cuda:" + std::to_string(index);
}

runtime::Device &Place::device() const {
  return name() == "cpu" ? runtime::Device::get("cpu", 0)
                         : runtime::Device::get(gpuRuntime(), index);
}

const runtime::ScalarType &typeOf(ScalarType type) { return typeOfCode(to<int32_t>(from(type))); }

runtime::Tensor layoutOf(const Tensor &tensor) {
  const void *data = nullptr;
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t code = 0;
  AtenTensorHandle handle = tensor.get();
  if (torch_get_const_data_ptr(handle, &data) || aoti_torch_get_dim(handle, &rank) ||
      aoti_torch_get_sizes(handle, &sizes) || aoti_torch_get_strides(handle, &strides) ||
      aoti_torch_get_dtype(handle, &code))
    refuse("cannot read a tensor's layout: it must be a dense tensor with storage");
  return {const_cast<void *>(data), &typeOfCode(code), runtime::Integers(sizes, rank),
          runtime::Integers(strides, rank)};
}

std::string_view gpuRuntime() { return GpuLibrary::get().name; }

runtime::Queue queueOf(const runtime::Device &device) {
  runtime::Queue queue = {nullptr, parallelFor};
  if (device.isGpu())
    TORCH_ERROR_CODE_CHECK(GpuLibrary::get().currentStream(device.ordinal, &queue.stream));
  return queue;
}

Tensor allocate(Place place, const runtime::ScalarType &type, runtime::Integers sizes,
                runtime::Integers strides) {
  AtenTensorHandle handle = nullptr;
  auto succeeds = [&] {
    return aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                                    kTypeCodes[&type - runtime::ScalarType::all().data()],
                                    place.type, place.index, &handle) == TORCH_SUCCESS;
  };
  if (succeeds())
    return Tensor(handle);
  if (Interpreter *python = interpreter()) {
    python->tryToAllocate(
        {&type, place.name(), {sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}});
    // Memory has come free since.
    if (succeeds())
      return Tensor(handle);
  }
  refuse("out of memory: torch could not allocate ", describe(type, sizes), " on ", place.name());
}

Tensor viewOf(const Tensor &tensor, runtime::Integers sizes, runtime::Integers strides,
              int64_t offset) {
  AtenTensorHandle view = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
      tensor.get(), std::ssize(sizes), sizes.data(), strides.data(), offset, &view));
  return Tensor(view);
}

void multiply(std::span<const Tensor> views) {
  Products products = views[0].is_cpu() ? Products() : GpuLibrary::get().products;
  AtenTensorHandle result = views[0].get(), left = views[1].get(), right = views[2].get();
  if (views.size() == 4 ? products.addmm(result, views[3].get(), left, right, 1, 1)
                        : (views[0].dim() == 3 ? products.bmm : products.mm)(result, left, right))
    refuse("torch failed while multiplying by decoded weights");
}

} // namespace fly

fly::runtime::ParallelFor flyAttachInterpreter(fly::Interpreter *interpreter) {
  fly::attached = interpreter;
  return fly::parallelFor;
}
