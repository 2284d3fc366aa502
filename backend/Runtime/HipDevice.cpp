#include "Runtime/Device.h"
#include "Runtime/HipApi.h"
#include "Runtime/Library.h"

namespace fly::runtime {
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

  void check(int status, std::string_view doing) const {
    if (status == 0)
      return;
    // HIP keeps an error until it is taken, and torch would raise it again at its next launch.
    takeLastError();
    refuse("HIP error ", status, " while ", doing, ": ", errorString(status));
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
  explicit HipDevice(int ordinal) : Device(ordinal) {
    int count = 0, status = hip.getDeviceCount(&count);
    if (status == hip::kErrorNoDevice || (status == 0 && count == 0))
      refuse("the HIP runtime is installed, but finds no AMD GPU");
    hip.check(status, "counting devices");
    hip::DeviceProperties properties = {};
    hip.check(hip.getProperties(&properties, ordinal), "opening device " + std::to_string(ordinal));
    chip.name = properties.chip;
    description = properties.name;
    // Of RDNA, HIP counts workgroup processors, which are two compute units each.
    processors = int64_t(properties.processors) * (properties.waveSize == 32 ? 2 : 1);
    sharedBytes = static_cast<int64_t>(properties.sharedBytes);
  }

private:
  Launcher load(const KernelBinary &binary) override {
    void *module = nullptr, *function = nullptr;
    // HIP may read the image again after this call.
    auto image = std::make_shared<const std::string>(binary.code);
    onDevice([&] {
      hip.check(hip.loadModule(&module, image->data()), "loading a kernel");
      hip.check(hip.getFunction(&function, module, binary.name.c_str()), "finding a kernel");
    });
    return [this, function, image, threads = binary.blockThreads](
               std::span<int64_t> arguments, std::span<const Extent>, int64_t work, Queue queue) {
      GridLaunch grid(arguments, work);
      onDevice([&] {
        hip.check(hip.launch(function, grid.columns, grid.rows, 1, threads, 1, 1, 0, queue.stream,
                             grid.addresses.data(), nullptr),
                  "launching a kernel");
      });
    };
  }

  /// A module belongs to the current device, and HIP refuses a stream of another one.
  template <typename Body>
  void onDevice(Body body) const {
    int current = 0;
    hip.check(hip.getDevice(&current), "reading the current device");
    if (current == ordinal) {
      body();
      return;
    }
    hip.check(hip.setDevice(ordinal), "switching device");
    auto goBack = [&](const int *earlier) { hip.setDevice(*earlier); };
    std::unique_ptr<int, decltype(goBack)> restore(&current, goBack);
    body();
  }

  HipRuntime hip;
};

} // namespace

std::unique_ptr<Device> openHipDevice(int ordinal) { return std::make_unique<HipDevice>(ordinal); }

} // namespace fly::runtime
