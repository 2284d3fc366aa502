#include "Runtime/Device.h"
#include "Runtime/Library.h"

#include <algorithm>
#include <deque>
#include <optional>

namespace fly::runtime {
namespace {

/// The part of the CUDA driver API that we use. Handles are opaque pointers.
struct CudaDriver {
  static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
  static constexpr int kProcessors = 16, kMostSharedOfBlock = 97;
  static constexpr int kErrorLog = 5, kErrorLogSize = 6;
  static constexpr int kMaxDynamicShared = 8, kCapturing = 1;

  static constexpr int kProgrammaticSerialization = 6;
  /// The first that captures such a launch in a graph.
  static constexpr int kOverlapVersion = 12030;

  struct LaunchAttribute {
    int id;
    alignas(8) std::array<int, 16> value;
  };

  struct LaunchConfig {
    unsigned grid[3], block[3], sharedBytes;
    void *stream;
    const LaunchAttribute *attributes;
    unsigned attributeCount;
  };

  CudaDriver() {
    Library library = Library::findOrOpen("libcuda.so", {"libcuda.so.1"});
    library.bind(init, "cuInit");
    library.bind(errorString, "cuGetErrorString");
    library.bind(getDevice, "cuDeviceGet");
    library.bind(getName, "cuDeviceGetName");
    library.bind(getAttribute, "cuDeviceGetAttribute");
    library.bind(retainContext, "cuDevicePrimaryCtxRetain");
    library.bind(currentContext, "cuCtxGetCurrent");
    library.bind(pushContext, "cuCtxPushCurrent_v2");
    library.bind(popContext, "cuCtxPopCurrent_v2");
    library.bind(loadLibrary, "cuLibraryLoadData");
    library.bind(getModule, "cuLibraryGetModule");
    library.bind(getFunction, "cuModuleGetFunction");
    library.bind(setFunctionAttribute, "cuFuncSetAttribute");
    library.bind(launch, "cuLaunchKernelEx");
    library.bind(captureInfo, "cuStreamGetCaptureInfo_v2");
    library.bind(getVersion, "cuDriverGetVersion");
  }

  void check(int status, std::string_view doing, const char *details = "") const {
    if (status == 0)
      return;
    const char *message = nullptr;
    errorString(status, &message);
    refuse("CUDA error ", status, " while ", doing, ": ", message ? message : "unknown", " ",
           details);
  }

  int (*init)(unsigned) = nullptr;
  int (*errorString)(int, const char **) = nullptr;
  int (*getDevice)(int *, int) = nullptr;
  int (*getName)(char *, int, int) = nullptr;
  int (*getAttribute)(int *, int, int) = nullptr;
  int (*retainContext)(void **, int) = nullptr;
  int (*currentContext)(void **) = nullptr;
  int (*pushContext)(void *) = nullptr;
  int (*popContext)(void **) = nullptr;
  int (*loadLibrary)(void **, const void *, int *, void **, unsigned, int *, void **,
                     unsigned) = nullptr;
  int (*getModule)(void **, void *) = nullptr;
  int (*getFunction)(void **, void *, const char *) = nullptr;
  int (*setFunctionAttribute)(void *, int, int) = nullptr;
  int (*launch)(const LaunchConfig *, void *, void **, void **) = nullptr;
  int (*captureInfo)(void *, int *, uint64_t *, void **, void *const **, size_t *) = nullptr;
  int (*getVersion)(int *) = nullptr;
};

/// The node that a stream's next launch would follow, in a graph that is being captured.
struct CapturedNode {
  uint64_t capture = 0;
  /// Null if there are none, or several.
  void *node = nullptr;

  bool operator==(const CapturedNode &) const = default;
};

/// Only in a capture can we tell that nothing has come between two launches of ours. The first lets
/// the second start once all earlier work has ended, so what the first does not touch is settled.
struct LastCaptured {
  CapturedNode place;
  std::vector<Extent> extents;

  int64_t settledAmong(std::span<const Extent> wanted) const {
    int64_t bits = 0;
    for (size_t position = 0; position < std::min(wanted.size(), kSettledBits); ++position)
      if (std::ranges::none_of(extents, [&](Extent own) { return own.meets(wanted[position]); }))
        bits |= int64_t(1) << position;
    return bits;
  }
};

thread_local LastCaptured lastCaptured;

/// The driver may assemble a library again for a later context, so these last as long as it does.
struct AssemblerOptions {
  std::array<char, 4096> log = {};
  std::array<int, 2> names = {CudaDriver::kErrorLog, CudaDriver::kErrorLogSize};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the size in a pointer's place.
  std::array<void *, 2> values = {log.data(), reinterpret_cast<void *>(log.size() - 1)};
};

constexpr CudaDriver::LaunchAttribute kStartEarly = {CudaDriver::kProgrammaticSerialization, {1}};

class CudaDevice : public Device {
public:
  explicit CudaDevice(int ordinal) : Device(ordinal) {
    cuda.check(cuda.init(0), "starting the driver");
    cuda.check(cuda.getDevice(&device, ordinal), "opening device " + std::to_string(ordinal));
    chip.name = concatenate("sm_", attribute(CudaDriver::kCapabilityMajor),
                            attribute(CudaDriver::kCapabilityMinor));
    processors = attribute(CudaDriver::kProcessors);
    sharedBytes = attribute(CudaDriver::kMostSharedOfBlock);
    std::array<char, 256> name = {};
    cuda.check(cuda.getName(name.data(), name.size() - 1, device), "naming the device");
    description = name.data();
  }

private:
  int attribute(int which) const {
    int value = 0;
    cuda.check(cuda.getAttribute(&value, which, device), "describing the device");
    return value;
  }

  Launcher load(const KernelBinary &binary) override {
    AssemblerOptions *options = nullptr;
    {
      std::scoped_lock lock(opening);
      // A context takes memory, which only asking for the chip's name must not.
      if (!context)
        cuda.check(cuda.retainContext(&context, device), "opening the device's context");
      options = &assembled.emplace_back();
    }
    void *library = nullptr, *module = nullptr, *function = nullptr;
    int shared = binary.sharedBytes > kCudaStaticSharedBytes ? binary.sharedBytes : 0;
    inContext([&] {
      // Threads that load modules wait for each other's assembly; those that load libraries do not.
      int status =
          cuda.loadLibrary(&library, binary.code.c_str(), options->names.data(),
                           options->values.data(), options->names.size(), nullptr, nullptr, 0);
      cuda.check(status != 0 ? status : cuda.getModule(&module, library), "loading a kernel",
                 options->log.data());
      cuda.check(cuda.getFunction(&function, module, binary.name.c_str()), "finding a kernel");
      if (shared != 0)
        cuda.check(cuda.setFunctionAttribute(function, CudaDriver::kMaxDynamicShared, shared),
                   "reserving shared memory");
    });
    CudaDriver::LaunchConfig common = {.grid = {1, 1, 1},
                                       .block = {static_cast<unsigned>(binary.blockThreads), 1, 1},
                                       .sharedBytes = static_cast<unsigned>(shared),
                                       .stream = nullptr,
                                       .attributes = &kStartEarly,
                                       .attributeCount = mayStartEarly(binary) ? 1U : 0U};
    return [this, function, common](std::span<int64_t> arguments, std::span<const Extent> extents,
                                    int64_t work, Queue queue) {
      GridLaunch grid(arguments, work);
      CudaDriver::LaunchConfig config = common;
      config.grid[0] = grid.columns;
      config.grid[1] = grid.rows;
      config.stream = queue.stream;
      inContext([&] {
        bool mayTell = common.attributeCount != 0 && !extents.empty();
        std::optional<CapturedNode> before = mayTell ? lastNodeOf(queue) : std::nullopt;
        int64_t settled = before && before->node && before == lastCaptured.place
                              ? lastCaptured.settledAmong(extents)
                              : 0;
        // The driver reads only as many arguments as the kernel has.
        if (arguments.size() < kSettledBits)
          grid.addresses[arguments.size()] = &settled;
        cuda.check(cuda.launch(&config, function, grid.addresses.data(), nullptr),
                   "launching a kernel");
        if (before)
          lastCaptured = {lastNodeOf(queue).value_or(CapturedNode()),
                          {extents.begin(), extents.end()}};
      });
    };
  }

  /// None unless the stream is being captured.
  std::optional<CapturedNode> lastNodeOf(Queue queue) const {
    int status = 0;
    uint64_t capture = 0;
    void *const *nodes = nullptr;
    size_t count = 0;
    // The launch reports a stream that is in error.
    if (cuda.captureInfo(queue.stream, &status, &capture, nullptr, &nodes, &count) != 0 ||
        status != CudaDriver::kCapturing)
      return std::nullopt;
    return CapturedNode{capture, count == 1 ? *nodes : nullptr};
  }

  /// Only a kernel that waits by itself may, and one from an older package does not.
  bool mayStartEarly(const KernelBinary &binary) const {
    int version = 0;
    cuda.check(cuda.getVersion(&version), "asking for the driver's version");
    return version >= CudaDriver::kOverlapVersion &&
           binary.code.find("griddepcontrol.wait") != std::string::npos;
  }

  template <typename Body>
  void inContext(Body body) const {
    void *current = nullptr;
    cuda.check(cuda.currentContext(&current), "reading the current context");
    if (current == context) {
      body();
      return;
    }
    cuda.check(cuda.pushContext(context), "switching device");
    std::unique_ptr<void *, decltype(cuda.popContext)> restore(&current, cuda.popContext);
    body();
  }

  CudaDriver cuda;
  int device = 0;
  std::mutex opening;
  void *context = nullptr;
  std::deque<AssemblerOptions> assembled;
};

} // namespace

std::unique_ptr<Device> openCudaDevice(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

} // namespace fly::runtime
