#include "Runtime/Device.h"
#include "Runtime/Library.h"

namespace fly::runtime {
namespace {

/// The part of the CUDA driver API that we use. Handles are opaque pointers.
struct CudaDriver {
  static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
  static constexpr int kProcessors = 16, kMostSharedOfBlock = 97;
  static constexpr int kErrorLog = 5, kErrorLogSize = 6;
  static constexpr int kMaxDynamicShared = 8;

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
    library.bind(loadModule, "cuModuleLoadDataEx");
    library.bind(getFunction, "cuModuleGetFunction");
    library.bind(setFunctionAttribute, "cuFuncSetAttribute");
    library.bind(launch, "cuLaunchKernelEx");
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
  int (*loadModule)(void **, const void *, unsigned, int *, void **) = nullptr;
  int (*getFunction)(void **, void *, const char *) = nullptr;
  int (*setFunctionAttribute)(void *, int, int) = nullptr;
  int (*launch)(const LaunchConfig *, void *, void **, void **) = nullptr;
  int (*getVersion)(int *) = nullptr;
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
    // A context takes memory, which only asking for the chip's name must not.
    if (std::scoped_lock lock(opening); !context)
      cuda.check(cuda.retainContext(&context, device), "opening the device's context");
    void *module = nullptr, *function = nullptr;
    int shared = binary.sharedBytes > kCudaStaticSharedBytes ? binary.sharedBytes : 0;
    inContext([&] {
      std::array<char, 4096> log = {};
      int options[] = {CudaDriver::kErrorLog, CudaDriver::kErrorLogSize};
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the size in a pointer's place.
      void *values[] = {log.data(), reinterpret_cast<void *>(log.size() - 1)};
      int status = cuda.loadModule(&module, binary.code.c_str(), 2, options, values);
      cuda.check(status, "loading a kernel", log.data());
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
    return [this, function, common](std::span<int64_t> arguments, int64_t work, Queue queue) {
      GridLaunch grid(arguments, work);
      CudaDriver::LaunchConfig config = common;
      config.grid[0] = grid.columns;
      config.grid[1] = grid.rows;
      config.stream = queue.stream;
      inContext([&] {
        cuda.check(cuda.launch(&config, function, grid.addresses.data(), nullptr),
                   "launching a kernel");
      });
    };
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
};

} // namespace

std::unique_ptr<Device> openCudaDevice(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

} // namespace fly::runtime
