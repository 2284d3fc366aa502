#pragma once

#include "Runtime/Device.h"
#include "StableAbi.h"
#include "Support/TensorView.h"

namespace fly {

/// The LibTorch that this process has loaded.
class Torch : public abi::Functions {
public:
  /// Throws if torch has not been imported.
  static const Torch &get();

  /// Throws if a call failed. LibTorch does not pass on why.
  static void check(abi::Status status, StringRef doing);

  TensorView view(abi::Handle tensor) const;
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
  decltype(aoti_torch_cpu_mm_out) gpuMm = nullptr, gpuBmm = nullptr;
  decltype(aoti_torch_cpu_addmm_out) gpuAddmm = nullptr;
  abi::Status (*currentStream)(int32_t, void **) = nullptr;
};

/// Defines the ops that compiled graphs call.
void registerTorchOps();

} // namespace fly
