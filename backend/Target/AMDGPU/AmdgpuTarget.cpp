#include "Target/AMDGPU/AmdgpuTarget.h"

#include "Target/AMDGPU/Linker.h"
#include "Target/Codegen.h"
#include "Target/GpuTarget.h"

#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

struct Chip {
  StringLiteral name;
  unsigned waveSize;
};

constexpr Chip kChips[] = {
    {.name = "gfx90a", .waveSize = 64},  {.name = "gfx942", .waveSize = 64},
    {.name = "gfx950", .waveSize = 64},  {.name = "gfx1100", .waveSize = 32},
    {.name = "gfx1151", .waveSize = 32}, {.name = "gfx1201", .waveSize = 32},
};

/// LLVM's default, version 6, needs ROCm 6.3.
constexpr unsigned kCodeObjectVersion = 500;

class AmdgpuTarget : public GpuTarget {
public:
  explicit AmdgpuTarget(const Chip &chip)
      : GpuTarget(chip.name.str(), gpuMachine(chip.waveSize, /*accessAlignment=*/1)) {}

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    return fly::createTargetMachine("amdgcn-amd-amdhsa", identity,
                                    "+wavefrontsize" + std::to_string(machine.waveSize));
  }

  std::string prepare(llvm::Function &entry) const override {
    entry.setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    entry.addFnAttr("amdgpu-flat-work-group-size",
                    llvm::formatv("{0},{0}", machine.blockThreads).str());
    entry.addFnAttr("uniform-work-group-size", "true");
    entry.getParent()->addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version",
                                     kCodeObjectVersion);
    // The attributor finds that the kernel needs none of the hidden arguments.
    return (kFunctionPasses + ",amdgpu-attributor").str();
  }

  std::string emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const override {
    return linkCodeObject(Target::emitBinary(module, targetMachine));
  }

  Value permuteBytes(Builder &b, Value low, Value high, Value selector) const override {
    return b.intrinsic("llvm.amdgcn.perm", b.getI32Type(), {high, low, selector});
  }
  unsigned selectorSpacing() const override { return 8; }

protected:
  Value threadId(Builder &b) const override {
    return b.intrinsic("llvm.amdgcn.workitem.id.x", b.getI32Type());
  }
  Value blockId(Builder &b, char axis) const override {
    return b.intrinsic(std::string("llvm.amdgcn.workgroup.id.") + axis, b.getI32Type());
  }
  void barrier(Builder &b) const override {
    LLVM::FenceOp::create(b, LLVM::AtomicOrdering::release, "workgroup");
    b.intrinsic("llvm.amdgcn.s.barrier", Type());
    LLVM::FenceOp::create(b, LLVM::AtomicOrdering::acquire, "workgroup");
  }
  Value shuffleXor(Builder &b, Value value, int64_t mask) const override {
    Value source = b.bitXor(b.bitAnd(threadId(b), machine.waveSize - 1), mask);
    return b.intrinsic("llvm.amdgcn.ds.bpermute", b.getI32Type(), {b.mul(source, 4), value});
  }
};

} // namespace

std::unique_ptr<Target> createAmdgpuTarget(StringRef chip) {
  // Code built without `:sramecc` or `:xnack` runs under either setting of each.
  StringRef name = chip.split(':').first;
  for (const Chip &known : kChips)
    if (known.name == name)
      return std::make_unique<AmdgpuTarget>(known);
  return nullptr;
}

SmallVector<StringRef> knownAmdgpuChips() {
  return llvm::map_to_vector(kChips, [](const Chip &chip) -> StringRef { return chip.name; });
}

} // namespace fly
