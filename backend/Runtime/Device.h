#pragma once

#include "Runtime/Executable.h"
#include "Runtime/Threads.h"

#include <array>
#include <memory>

namespace fly::runtime {

/// Calls `body` on disjoint ranges that cover [0, count), each at least `grain` long.
using ParallelFor = void (*)(int64_t count, int64_t grain,
                             void (*body)(int64_t begin, int64_t end, void *context),
                             void *context);

/// Where a launch goes: a stream on a GPU, a thread pool on the host. Null is the default stream,
/// or the calling thread.
struct Queue {
  void *stream = nullptr;
  ParallelFor parallelFor = nullptr;
};

/// The addresses that a kernel can reach through one argument.
struct Extent {
  int64_t begin = 0, end = 0;

  bool meets(const Extent &other) const { return begin < other.end && other.begin < end; }
};

/// Every argument is eight bytes: an address or an integer. There is an extent for each, or none at
/// all if they are not known. Throws `std::out_of_range` if a host kernel meets a bad index.
using Launcher = std::function<void(std::span<int64_t> arguments, std::span<const Extent> extents,
                                    int64_t work, Queue queue)>;

class Device {
public:
  /// `runtime` is "cpu", "cuda" or "hip". Throws with the cause if it or the device is missing. A
  /// device stays open until the process ends.
  static Device &get(std::string_view runtime, int ordinal);

  virtual ~Device() = default;
  Device(const Device &) = delete;
  Device &operator=(const Device &) = delete;

  /// The code stays loaded until the process ends, as a captured graph may still use it.
  const Launcher &launcher(const KernelBinary &binary);

  /// Throws, naming both, unless code for `wanted` runs here.
  void checkRuns(const Chip &wanted) const;

  bool isGpu() const { return chip.features.empty(); }
  /// What selects this device's target in the compiler, as in "sm_90:processors=132:shared=232448".
  std::string target() const;

  Chip chip;
  /// Of a GPU: its multiprocessors or compute units, and the most shared memory of a block.
  int64_t processors = 0, sharedBytes = 0;
  std::string description;
  int ordinal;

protected:
  explicit Device(int ordinal) : ordinal(ordinal) {}

  /// May be called from several threads at once.
  virtual Launcher load(const KernelBinary &binary) = 0;

private:
  OnceMap<std::string, Launcher> launchers;
};

/// How many of our kernels this process has launched, on any device.
int64_t launchCount();

std::unique_ptr<Device> openHostDevice();
std::unique_ptr<Device> openCudaDevice(int ordinal);
std::unique_ptr<Device> openHipDevice(int ordinal);

/// A launch as the GPU runtimes take it.
struct GridLaunch {
  GridLaunch(std::span<int64_t> arguments, int64_t blocks);

  unsigned columns, rows;
  /// A kernel has 4 KiB for its arguments.
  std::array<void *, 512> addresses;
};

} // namespace fly::runtime
