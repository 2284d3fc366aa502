#include "Torch.h"

#include "Support/Library.h"

namespace fly {

Torch::Torch() {
  std::optional<Library> core = Library::findLoaded("libtorch_cpu.so");
  if (!core)
    fail("torch has not been imported");
#define FLY_BIND(name, ...) core->bind(name, #name);
  FLY_STABLE_ABI(FLY_BIND)
#undef FLY_BIND
  cpuDevice = aoti_torch_device_type_cpu();
  gpuDevice = aoti_torch_device_type_cuda();
  deleteBox = reinterpret_cast<decltype(deleteBox)>(core->find("torch_delete_stable_ivalue"));
  check(aoti_torch_library_init_fragment("fly", "fly_torch", 0, &schemas) |
            aoti_torch_library_init_impl("fly", "CompositeExplicitAutograd", "fly_torch", 0,
                                         &kernels),
        "opening the op namespace 'fly'");

  for (const DType &dtype : DType::all()) {
    // Functions that were added from 2.10 on lack the prefix.
    std::string name = ("torch_dtype_" + dtype.name).str(), older = "aoti_" + name;
    int32_t (*code)() = nullptr;
    core->bind(code, core->find(older.c_str()) ? older.c_str() : name.c_str());
    dtypeCodes.push_back(code());
  }

  std::optional<Library> gpu = Library::findLoaded("libtorch_hip.so");
  if (gpu)
    gpuRuntime = "hip";
  else
    gpu = Library::findLoaded("libtorch_cuda.so");
  if (!gpu)
    return;
  gpu->bind(currentStream, "aoti_torch_get_current_cuda_stream");
  gpu->bind(gpuMm, "aoti_torch_cuda_mm_out");
  gpu->bind(gpuBmm, "aoti_torch_cuda_bmm_out");
  gpu->bind(gpuAddmm, "aoti_torch_cuda_addmm_out");
}

void Torch::multiply(bool onGpu, abi::Handle result, ArrayRef<abi::Handle> operands) const {
  constexpr StringLiteral kDoing = "multiplying by decoded weights";
  if (operands.size() == 3)
    check((onGpu ? gpuAddmm : aoti_torch_cpu_addmm_out)(result, operands[2], operands[0],
                                                        operands[1], 1, 1),
          kDoing);
  else if (view(result).sizes.size() == 3)
    check((onGpu ? gpuBmm : aoti_torch_cpu_bmm_out)(result, operands[0], operands[1]), kDoing);
  else
    check((onGpu ? gpuMm : aoti_torch_cpu_mm_out)(result, operands[0], operands[1]), kDoing);
}

const Torch &Torch::get() {
  static const Torch kTorch;
  return kTorch;
}

void Torch::check(abi::Status status, StringRef doing) {
  if (status != 0)
    fail("torch failed while {0}", doing);
}

void Torch::define(const std::string &name, StringRef schema, abi::BoxedKernel *kernel) const {
  check(aoti_torch_library_def(schemas, (name + schema.str()).c_str()), "defining " + name);
  check(torch_library_impl(kernels, name.c_str(), kernel, abi::kVersion), "registering " + name);
}

void Torch::takeList(abi::StackValue list, function_ref<void(abi::StackValue)> take) const {
  size_t size = 0;
  torch_list_size(toHandle(list), &size);
  for (size_t position = 0; position < size; ++position) {
    abi::StackValue item = 0;
    torch_list_get_item(toHandle(list), position, &item);
    take(item);
  }
  torch_delete_list(toHandle(list));
}

std::optional<abi::StackValue> Torch::takeOptional(abi::StackValue optional) const {
  auto *box = static_cast<abi::StackValue *>(toHandle(optional));
  if (!box)
    return std::nullopt;
  abi::StackValue value = *box;
  if (deleteBox)
    deleteBox(box);
  else
    delete box;
  return value;
}

StringRef Torch::textOf(abi::Handle string) const {
  const char *text = nullptr;
  size_t length = 0;
  torch_string_c_str(string, &text);
  torch_string_length(string, &length);
  return {text, length};
}

TensorView Torch::view(abi::Handle tensor) const {
  const void *data = nullptr;
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t code = 0;
  check(torch_get_const_data_ptr(tensor, &data) | aoti_torch_get_dim(tensor, &rank) |
            aoti_torch_get_sizes(tensor, &sizes) | aoti_torch_get_strides(tensor, &strides) |
            aoti_torch_get_dtype(tensor, &code),
        "reading a tensor's layout: it must be a dense tensor with storage");
  return {const_cast<void *>(data), &dtypeOf(code), ArrayRef(sizes, rank), ArrayRef(strides, rank)};
}

std::pair<int32_t, int32_t> Torch::deviceOf(abi::Handle tensor) const {
  int32_t type = 0, index = 0;
  aoti_torch_get_device_type(tensor, &type);
  aoti_torch_get_device_index(tensor, &index);
  return {type, index};
}

const DType &Torch::dtypeOf(int32_t code) const {
  const int32_t *known = llvm::find(dtypeCodes, code);
  if (known == dtypeCodes.end())
    fail("expected bool, an integer or a real float, but got a dtype that fly-torch does not "
         "support");
  return DType::all()[known - dtypeCodes.begin()];
}

Queue Torch::hostQueue() {
  return {
      .parallelFor = [](int64_t count, int64_t grain, function_ref<void(int64_t, int64_t)> body) {
        auto call = [](int64_t begin, int64_t end, void *context) {
          (*static_cast<decltype(body) *>(context))(begin, end);
        };
        check(get().torch_parallel_for(0, count, grain, call, &body),
              "running a kernel on its threads");
      }};
}

Queue Torch::gpuQueue(int32_t deviceIndex) const {
  if (!currentStream)
    fail("this build of torch has no GPU support");
  Queue queue;
  check(currentStream(deviceIndex, &queue.stream), "finding the current stream");
  return queue;
}

} // namespace fly
