#include "Runtime/Device.h"

#include "Runtime/Error.h"

#include <algorithm>
#include <atomic>

namespace fly::runtime {
namespace {

auto &devices = lasting<OnceMap<std::pair<std::string, int>, std::unique_ptr<Device>>>();

std::atomic<int64_t> launches = 0;

/// Code for an AMD GPU runs under either setting of `:sramecc` and of `:xnack`.
std::string_view withoutSettings(std::string_view chip) { return chip.substr(0, chip.find(':')); }

} // namespace

Device &Device::get(std::string_view runtime, int ordinal) {
  return *devices.get({std::string(runtime), ordinal}, [&] {
    if (runtime == "cuda")
      return openCudaDevice(ordinal);
    if (runtime == "hip")
      return openHipDevice(ordinal);
    if (runtime == "cpu")
      return openHostDevice();
    refuse("unknown device type '", runtime, "': expected cpu, cuda or hip");
  });
}

const Launcher &Device::launcher(const KernelBinary &binary) {
  return launchers.get(binary.key, [&]() -> Launcher {
    return [launch = load(binary)](auto... details) {
      launches.fetch_add(1, std::memory_order_relaxed);
      launch(details...);
    };
  });
}

std::string Device::target() const {
  if (!isGpu())
    return "cpu";
  return concatenate(withoutSettings(chip.name), ":processors=", processors,
                     ":shared=", sharedBytes);
}

int64_t launchCount() { return launches; }

void Device::checkRuns(const Chip &wanted) const {
  std::string lacking;
  for (const std::string &feature : wanted.features)
    if (std::ranges::find(chip.features, feature) == chip.features.end())
      lacking += (lacking.empty() ? ", which lacks " : ", ") + feature;
  if (isGpu() || wanted.features.empty()
          ? withoutSettings(wanted.name) != withoutSettings(chip.name)
          : !lacking.empty())
    refuse("the kernels were compiled for ", wanted.name, ", and cannot run on ", chip.name,
           isGpu() ? "" : lacking);
}

GridLaunch::GridLaunch(std::span<int64_t> arguments, int64_t blocks)
    : columns(std::min(blocks, kGridWidth)), rows((blocks - 1) / kGridWidth + 1) {
  constexpr int64_t kMaxRows = 65535;
  if (blocks > kMaxRows * kGridWidth)
    refuse("a launch of ", blocks, " blocks is too large");
  if (arguments.size() > addresses.size())
    refuse("a GPU kernel takes up to ", addresses.size(), " arguments, not ", arguments.size());
  std::ranges::transform(arguments, addresses.begin(), [](int64_t &each) { return &each; });
}

} // namespace fly::runtime
