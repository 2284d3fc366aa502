#pragma once

#include "Runtime/KernelBinary.h"

#include <stdexcept>

namespace fly {

/// Calls `body` on disjoint ranges that cover [0, count), each at least `grain` long.
using ParallelFor = void (*)(int64_t count, int64_t grain,
                             function_ref<void(int64_t, int64_t)> body);

/// Where a launch goes: a stream on a GPU, a thread pool on the host. Null is the default stream,
/// or the calling thread.
struct Queue {
  void *stream = nullptr;
  ParallelFor parallelFor = nullptr;
};

/// Every argument is eight bytes: an address or an integer. Throws `std::out_of_range` if a host
/// kernel meets a bad index, and `Error` for anything else.
using Launcher = std::function<void(MutableArrayRef<int64_t> arguments, int64_t work, Queue queue)>;

class Device {
public:
  Device() = default;
  virtual ~Device() = default;
  Device(const Device &) = delete;
  Device &operator=(const Device &) = delete;

  /// The name that selects this device's target.
  virtual std::string chip() const = 0;
  virtual std::string description() const = 0;
  /// The code stays loaded until the process ends, as a captured graph may still use it.
  virtual Launcher load(const KernelBinary &binary) = 0;
};

// Each throws with the cause if its runtime or the device is missing.
std::unique_ptr<Device> openHostDevice();
std::unique_ptr<Device> openCudaDevice(int ordinal);
std::unique_ptr<Device> openHipDevice(int ordinal);

/// The columns and rows of a grid with at least `blocks` blocks.
std::pair<unsigned, unsigned> gridFor(int64_t blocks);

} // namespace fly
