#pragma once

#include "Runtime/Device.h"
#include "StableAbi.h"
#include "Support/TensorView.h"

namespace fly {

// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline abi::Handle toHandle(abi::StackValue value) { return reinterpret_cast<abi::Handle>(value); }
inline abi::StackValue toStackValue(abi::Handle handle) {
  return reinterpret_cast<abi::StackValue>(handle);
}

/// The LibTorch that this process has loaded.
class Torch : public abi::Functions {
public:
  /// Throws if torch has not been imported.
  static const Torch &get();

  /// Throws if a call failed. LibTorch does not pass on why.
  static void check(abi::Status status, StringRef doing);

  /// Adds `fly::name`, for every device. The schema starts at its bracket.
  void define(const std::string &name, StringRef schema, abi::BoxedKernel *kernel) const;

  /// These free what the dispatcher passed, and hand over what was in it.
  void takeList(abi::StackValue list, function_ref<void(abi::StackValue)> take) const;
  std::optional<abi::StackValue> takeOptional(abi::StackValue optional) const;

  StringRef textOf(abi::Handle string) const;
  TensorView view(abi::Handle tensor) const;
  /// The type and the index.
  std::pair<int32_t, int32_t> deviceOf(abi::Handle tensor) const;
  const DType &dtypeOf(int32_t code) const;
  int32_t codeOf(const DType &dtype) const { return dtypeCodes[&dtype - DType::all().data()]; }

  /// Torch's thread pool, or its current stream on a GPU.
  static Queue hostQueue();
  Queue gpuQueue(int32_t deviceIndex) const;

  /// Torch's own product of two matrices, or batches of them, and perhaps a bias.
  void multiply(bool onGpu, abi::Handle result, ArrayRef<abi::Handle> operands) const;

  /// "hip" under a ROCm build of torch, which calls its devices "cuda" too.
  StringRef gpuRuntime = "cuda";
  int32_t cpuDevice = 0, gpuDevice = 0;

private:
  Torch();

  SmallVector<int32_t> dtypeCodes;
  abi::Handle schemas = nullptr, kernels = nullptr;
  /// From 2.13 on. Before, the caller deletes.
  abi::Status (*deleteBox)(abi::StackValue *) = nullptr;
  decltype(aoti_torch_cpu_mm_out) gpuMm = nullptr, gpuBmm = nullptr;
  decltype(aoti_torch_cpu_addmm_out) gpuAddmm = nullptr;
  abi::Status (*currentStream)(int32_t, void **) = nullptr;
};

} // namespace fly
