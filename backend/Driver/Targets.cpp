#include "Driver/Targets.h"

#include "Support/Error.h"
#include "Support/ForkSafeMutex.h"
#include "Target/AMDGPU/AmdgpuTarget.h"
#include "Target/CPU/CpuTarget.h"
#include "Target/NVPTX/NvptxTarget.h"

namespace fly {

std::unique_ptr<Target> createTarget(StringRef chip) {
  for (auto *create : {createAmdgpuTarget, createNvptxTarget, createCpuTarget})
    if (std::unique_ptr<Target> target = create(chip))
      return target;
  fail("unknown chip '{0}': fly-torch compiles for {1}", chip, llvm::join(knownChips(), ", "));
}

SmallVector<StringRef> knownChips() {
  SmallVector<StringRef> chips;
  for (auto *known : {knownAmdgpuChips, knownNvptxChips, knownCpuChips})
    chips.append(known());
  return chips;
}

Device &getDevice(StringRef runtime, int ordinal) {
  // Never destroyed: a GPU runtime may be gone by the time that statics are.
  static auto &devices = *new std::map<std::pair<std::string, int>, std::unique_ptr<Device>>;
  std::scoped_lock lock(forkSafeMutex<Device>());
  std::unique_ptr<Device> &device = devices[{runtime.str(), ordinal}];
  if (device)
    return *device;
  if (runtime == "cuda")
    device = openCudaDevice(ordinal);
  else if (runtime == "hip")
    device = openHipDevice(ordinal);
  else if (runtime == "cpu")
    device = openHostDevice();
  else
    fail("unknown device type '{0}': expected cpu, cuda or hip", runtime);
  return *device;
}

} // namespace fly
