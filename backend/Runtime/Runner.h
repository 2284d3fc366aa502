#pragma once

#include "Runtime/Device.h"
#include "Runtime/RecentMap.h"

#include <stdexcept>

namespace fly::runtime {

/// A `View`, with its formulas worked out.
struct Window {
  int64_t buffer;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
};

/// What one call needs of whoever owns the tensors. Buffers are numbered as in a `Plan`.
class Framework {
public:
  /// Throws if the input is not on the device, or for a host scalar on the CPU.
  virtual void checkPlace(size_t input, bool isHostScalar) = 0;
  virtual void *allocate(size_t buffer, const ScalarType &type, Integers sizes, Integers strides,
                         bool isFirstResult) = 0;
  /// Kernels in the queue may still be using it.
  virtual void release(size_t buffer) = 0;
  /// Makes the buffer the call's next result.
  virtual void yield(size_t buffer) = 0;
  /// See `Product`.
  virtual void multiply(std::span<const Window> views) = 0;
  virtual Queue queue() = 0;

protected:
  ~Framework() = default;
};

/// No plan of the executable serves a call. Nothing has run.
struct NoPlan : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Runs one piece of a graph on one device, from any number of threads.
class Runner {
public:
  /// Gives an executable that has a plan for these inputs and sizes.
  using Source =
      std::function<std::shared_ptr<const Executable>(std::span<const Tensor>, Integers sizes)>;

  Runner(Source source, int64_t sizeCount, int64_t integerCount, Device &device)
      : device(device), source(std::move(source)), sizeCount(sizeCount),
        integerCount(integerCount) {}
  /// Throws, naming both chips, if the executable is for another.
  Runner(Executable executable, Device &device);

  void run(std::span<const Tensor> inputs, Integers numbers, Framework &framework);

  Device &device;

private:
  struct BoundPlan;
  static constexpr size_t kMaxLayouts = 128;

  Source source;
  int64_t sizeCount, integerCount;
  RecentMap<BoundPlan, kMaxLayouts> plans;
};

} // namespace fly::runtime
