#include "Runtime/Device.h"
#include "Runtime/Library.h"

#include <algorithm>
#include <atomic>
#include <dlfcn.h>
#include <fstream>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

namespace fly::runtime {
namespace {

using Entry = void(const int64_t *arguments, int64_t begin, int64_t end, int32_t *fault,
                   void *shared);

/// Fewer elements than this are not worth waking a thread for.
constexpr int64_t kElementsForThread = 1 << 16;

constexpr int32_t kOutOfMemory = -1;

/// Null if there is no room.
void *memoryOfThread(size_t bytes) {
  constexpr size_t kLineBytes = 64;
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  thread_local size_t capacity = 0;
  if (!memory || capacity < bytes) {
    capacity = (bytes / kLineBytes + 1) * kLineBytes;
    memory.reset(std::aligned_alloc(kLineBytes, capacity));
  }
  return memory.get();
}

struct HostLaunch {
  Entry *entry;
  const int64_t *arguments;
  size_t sharedBytes;
  std::atomic<int32_t> fault = 0;

  static void runRange(int64_t begin, int64_t end, void *context) {
    auto &launch = *static_cast<HostLaunch *>(context);
    int32_t own = 0;
    if (void *shared = memoryOfThread(launch.sharedBytes))
      launch.entry(launch.arguments, begin, end, &own, shared);
    else
      own = kOutOfMemory;
    // Streaming stores are ordered by nothing less.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (own != 0)
      launch.fault = own;
  }

  void run(int64_t work, int64_t grain, Queue queue) {
    if (queue.parallelFor && work > grain)
      queue.parallelFor(work, grain, runRange, this);
    else
      runRange(0, work, this);
    if (fault == static_cast<int32_t>(HostFault::IndexOutOfRange))
      throw std::out_of_range("index out of range: an index is out of bounds for its dimension");
    if (fault == kOutOfMemory)
      refuse("out of memory: a thread needs ", sharedBytes, " bytes to work in");
    if (fault != 0)
      refuse("ZeroDivisionError: integer division or remainder by zero");
  }
};

/// Linux's flags also tell of timers, virtualisation and the like, on which no kernel depends.
bool isInstructionSet(std::string_view flag) {
  constexpr std::string_view kFamilies[] = {"abm", "avx",  "bmi",  "f16c", "fma",  "gfni", "movbe",
                                            "pni", "popc", "sse",  "ssse", "xop",  "tbm",  "apx",
                                            "sve", "i8mm", "bf16", "fphp", "asimd"};
  return std::ranges::any_of(kFamilies, [&](auto family) { return flag.starts_with(family); });
}

/// Linux ends a process that uses AMX's registers without having asked for them.
bool mayUseAmx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Chip readHostChip() {
  utsname system = {};
  uname(&system);
  Chip chip = {system.machine, {system.machine}};
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    std::istringstream value(line.substr(line.find(':') + 1));
    if (line.starts_with("model name"))
      std::getline(value >> std::ws, chip.name);
    if (line.starts_with("flags") || line.starts_with("Features"))
      for (std::string flag; value >> flag;)
        if (isInstructionSet(flag) || (flag == "amx_int8" && mayUseAmx()))
          chip.features.push_back(flag);
  }
  return chip;
}

class HostDevice : public Device {
public:
  HostDevice() : Device(0) {
    chip = readHostChip();
    description = chip.name;
    // A kernel names no library, so that it loads on any system. It may call these, to convert
    // float16 or for a remainder, and Python does not load them for all to see.
    for (const char *library : {"libgcc_s.so.1", "libm.so.6"})
      dlopen(library, RTLD_LAZY | RTLD_GLOBAL);
  }

private:
  Launcher load(const KernelBinary &binary) override {
    Entry *entry = nullptr;
    Library::openImage(binary.code).bind(entry, binary.name.c_str());
    int64_t grain =
        std::max<int64_t>(kElementsForThread / std::max<int64_t>(binary.itemSize, 1), 1);
    return [entry, grain, shared = static_cast<size_t>(binary.sharedBytes)](
               std::span<int64_t> arguments, std::span<const Extent>, int64_t work, Queue queue) {
      HostLaunch{entry, arguments.data(), shared}.run(work, grain, queue);
    };
  }
};

} // namespace

std::unique_ptr<Device> openHostDevice() { return std::make_unique<HostDevice>(); }

} // namespace fly::runtime
