#include "Runtime/Device.h"
#include "Support/Library.h"

#include "llvm/ADT/ScopeExit.h"

namespace fly {
namespace {

/// The part of the CUDA driver API that we use. Handles are opaque pointers.
struct CudaDriver {
  static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
  static constexpr int kErrorLog = 5, kErrorLogSize = 6;
  static constexpr int kMaxDynamicShared = 8;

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
    library.bind(launch, "cuLaunchKernel");
  }

  void check(int status, StringRef doing, StringRef details = "") const {
    if (status == 0)
      return;
    const char *message = nullptr;
    errorString(status, &message);
    fail("CUDA error {0} while {1}: {2} {3}", status, doing, message ? message : "unknown",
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
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                void *, void **, void **) = nullptr;
};

class CudaDevice : public Device {
public:
  explicit CudaDevice(int ordinal) {
    cuda.check(cuda.init(0), "starting the driver");
    cuda.check(cuda.getDevice(&device, ordinal), "opening device " + std::to_string(ordinal));
  }

  std::string chip() const override {
    int major = 0, minor = 0;
    cuda.check(cuda.getAttribute(&major, CudaDriver::kCapabilityMajor, device), "naming the chip");
    cuda.check(cuda.getAttribute(&minor, CudaDriver::kCapabilityMinor, device), "naming the chip");
    return llvm::formatv("sm_{0}{1}", major, minor);
  }

  std::string description() const override {
    std::array<char, 256> name = {};
    cuda.check(cuda.getName(name.data(), name.size() - 1, device), "naming the device");
    return name.data();
  }

  Launcher load(const KernelBinary &binary) override {
    if (!context)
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
    return [this, function, shared, threads = binary.blockThreads](
               MutableArrayRef<int64_t> arguments, int64_t work, Queue queue) {
      SmallVector<void *, 16> addresses(llvm::make_pointer_range(arguments));
      auto [columns, rows] = gridFor(work);
      inContext([&] {
        cuda.check(cuda.launch(function, columns, rows, 1, threads, 1, 1, shared, queue.stream,
                               addresses.data(), nullptr),
                   "launching a kernel");
      });
    };
  }

private:
  void inContext(function_ref<void()> body) const {
    void *current = nullptr;
    cuda.check(cuda.currentContext(&current), "reading the current context");
    if (current == context) {
      body();
      return;
    }
    cuda.check(cuda.pushContext(context), "switching device");
    llvm::scope_exit restore([&] { cuda.popContext(&current); });
    body();
  }

  CudaDriver cuda;
  int device = 0;
  void *context = nullptr;
};

} // namespace

std::unique_ptr<Device> openCudaDevice(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

} // namespace fly
