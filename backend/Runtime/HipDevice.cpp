#include "Runtime/Device.h"
#include "Runtime/HipApi.h"
#include "Support/Library.h"

#include "llvm/ADT/ScopeExit.h"

#include <deque>

namespace fly {
namespace {

struct HipRuntime {
  HipRuntime() {
    Library library =
        Library::findOrOpen("libamdhip64", {"libamdhip64.so", "libamdhip64.so.7",
                                            "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"});
    library.bind(errorString, "hipGetErrorString");
    library.bind(takeLastError, "hipGetLastError");
    library.bind(getDeviceCount, "hipGetDeviceCount");
    library.bind(getDevice, "hipGetDevice");
    library.bind(setDevice, "hipSetDevice");
    library.bind(getProperties, "hipGetDevicePropertiesR0600");
    library.bind(loadModule, "hipModuleLoadData");
    library.bind(getFunction, "hipModuleGetFunction");
    library.bind(launch, "hipModuleLaunchKernel");
  }

  void check(int status, StringRef doing) const {
    if (status == 0)
      return;
    // HIP keeps an error until it is taken, and torch would raise it again at its next launch.
    takeLastError();
    fail("HIP error {0} while {1}: {2}", status, doing, errorString(status));
  }

  hip::GetErrorString *errorString = nullptr;
  hip::GetLastError *takeLastError = nullptr;
  hip::GetDeviceCount *getDeviceCount = nullptr;
  hip::GetDevice *getDevice = nullptr;
  hip::SetDevice *setDevice = nullptr;
  hip::GetDeviceProperties *getProperties = nullptr;
  hip::ModuleLoadData *loadModule = nullptr;
  hip::ModuleGetFunction *getFunction = nullptr;
  hip::ModuleLaunchKernel *launch = nullptr;
};

class HipDevice : public Device {
public:
  explicit HipDevice(int ordinal) : ordinal(ordinal) {
    int count = 0, status = hip.getDeviceCount(&count);
    if (status == hip::kErrorNoDevice || (status == 0 && count == 0))
      fail("the HIP runtime is installed, but finds no AMD GPU");
    hip.check(status, "counting devices");
    hip.check(hip.getProperties(&properties, ordinal), "opening device " + std::to_string(ordinal));
  }

  std::string chip() const override { return properties.chip; }
  std::string description() const override { return properties.name; }

  Launcher load(const KernelBinary &binary) override {
    void *module = nullptr, *function = nullptr;
    onDevice([&] {
      // HIP may read the image again after this call.
      hip.check(hip.loadModule(&module, images.emplace_back(binary.code).data()),
                "loading a kernel");
      hip.check(hip.getFunction(&function, module, binary.name.c_str()), "finding a kernel");
    });
    return [this, function, threads = binary.blockThreads](MutableArrayRef<int64_t> arguments,
                                                           int64_t work, Queue queue) {
      SmallVector<void *, 16> addresses(llvm::make_pointer_range(arguments));
      auto [columns, rows] = gridFor(work);
      onDevice([&] {
        hip.check(hip.launch(function, columns, rows, 1, threads, 1, 1, 0, queue.stream,
                             addresses.data(), nullptr),
                  "launching a kernel");
      });
    };
  }

private:
  /// A module belongs to the current device, and HIP refuses a stream of another one.
  void onDevice(function_ref<void()> body) const {
    int current = 0;
    hip.check(hip.getDevice(&current), "reading the current device");
    if (current == ordinal) {
      body();
      return;
    }
    hip.check(hip.setDevice(ordinal), "switching device");
    llvm::scope_exit restore([&] { hip.setDevice(current); });
    body();
  }

  HipRuntime hip;
  int ordinal;
  hip::DeviceProperties properties = {};
  std::deque<std::string> images;
};

} // namespace

std::unique_ptr<Device> openHipDevice(int ordinal) { return std::make_unique<HipDevice>(ordinal); }

} // namespace fly
