#include "Driver/Targets.h"

#include "Support/Error.h"
#include "Target/AMDGPU/AmdgpuTarget.h"
#include "Target/CPU/CpuTarget.h"
#include "Target/NVPTX/NvptxTarget.h"

#include "llvm/Support/TargetSelect.h"

namespace fly {

std::unique_ptr<Target> createTarget(StringRef chip) {
  // All of them, as lld would otherwise add the rest while another thread looks one up.
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeAllTargets();
    llvm::InitializeAllTargetMCs();
    llvm::InitializeAllAsmPrinters();
    llvm::InitializeAllAsmParsers();
  });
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

runtime::Chip describeChip(StringRef chip) {
  if (createTarget(chip)->machine.isGpu())
    return {chip.str(), {}};
  if (chip == "cpu")
    return runtime::Device::get("cpu", 0).chip;
  runtime::Chip level = {chip.str(), {"x86_64"}};
  if (chip != "x86-64")
    level.features.insert(level.features.end(),
                          {"abm", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"});
  if (chip == "x86-64-v4")
    level.features.insert(level.features.end(),
                          {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"});
  return level;
}

} // namespace fly
