#include "Driver/Targets.h"

#include "Support/Error.h"
#include "Target/AMDGPU/AmdgpuTarget.h"
#include "Target/CPU/CpuTarget.h"
#include "Target/NVPTX/NvptxTarget.h"

#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

/// Takes a device's own numbers from its settings. The others do not matter: code for an AMD GPU
/// runs under either `sramecc` and either `xnack`.
void fitToDevice(Target &target, StringRef settings) {
  for (StringRef setting : llvm::split(settings, ':')) {
    auto [name, digits] = setting.split('=');
    unsigned *field = name == "processors" ? &target.machine.processors
                      : name == "shared"   ? &target.machine.sharedBytes
                      : name == "tile"     ? &target.machine.trialTile
                      : name == "panel"    ? &target.machine.trialPanel
                      : name == "splits"   ? &target.machine.trialSplits
                      : name == "streams"  ? &target.machine.trialStreams
                      : name == "rows"     ? &target.machine.trialRows
                                           : nullptr;
    unsigned number = 0;
    if (!field || digits.getAsInteger(10, number) || number == 0 || number == *field)
      continue;
    *field = number;
    target.identity += (":" + setting).str();
  }
}

} // namespace

std::unique_ptr<Target> createTarget(StringRef chip) {
  // All of them, as lld would otherwise add the rest while another thread looks one up.
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeAllTargets();
    llvm::InitializeAllTargetMCs();
    llvm::InitializeAllAsmPrinters();
    llvm::InitializeAllAsmParsers();
  });
  auto [name, settings] = chip.split(':');
  for (auto *create : {createAmdgpuTarget, createNvptxTarget, createCpuTarget}) {
    if (std::unique_ptr<Target> target = create(name)) {
      fitToDevice(*target, settings);
      return target;
    }
  }
  fail("unknown chip '{0}': fly-torch compiles for {1}", name, llvm::join(knownChips(), ", "));
}

SmallVector<StringRef> knownChips() {
  SmallVector<StringRef> chips;
  for (auto *known : {knownAmdgpuChips, knownNvptxChips, knownCpuChips})
    chips.append(known());
  return chips;
}

runtime::Chip describeChip(StringRef chip) {
  if (createTarget(chip)->machine.isGpu())
    return {chip.split(':').first.str(), {}};
  if (chip.split(':').first == "cpu")
    return runtime::Device::get("cpu", 0).chip;
  return {chip.str(), flagsOfCpuLevel(chip.split(':').first)};
}

} // namespace fly
