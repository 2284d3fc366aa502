#include "Target/AMDGPU/AmdgpuTarget.h"

#include "Target/AMDGPU/Linker.h"
#include "Target/Codegen.h"
#include "Target/GpuTarget.h"

#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

/// A family's matrix instruction, of 16 rows and 16 columns.
struct Matrix {
  MatrixUnit unit;
  StringLiteral forHalf, forBFloat;
  /// The older intrinsics take a bfloat16 as its bits.
  bool takesBFloat = false;
};

constexpr Matrix kCdna2 = {
    .unit = {}, .forHalf = "mfma.f32.16x16x16f16", .forBFloat = "mfma.f32.16x16x16bf16.1k"};
constexpr Matrix kCdna4 = {.unit = {.depth = 8},
                           .forHalf = "mfma.f32.16x16x32.f16",
                           .forBFloat = "mfma.f32.16x16x32.bf16",
                           .takesBFloat = true};
constexpr Matrix kRdna3 = {
    .unit = {.slots = 1, .depth = 16, .sumsPerLane = 8, .laneStep = 1, .sumStep = 2},
    .forHalf = "wmma.f32.16x16x16.f16",
    .forBFloat = "wmma.f32.16x16x16.bf16"};
constexpr Matrix kRdna4 = {.unit = {.slots = 2, .depth = 8, .sumsPerLane = 8, .laneStep = 8},
                           .forHalf = kRdna3.forHalf,
                           .forBFloat = kRdna3.forBFloat};

struct Chip {
  StringLiteral name;
  unsigned waveSize;
  const Matrix *matrix;
  unsigned processors;
  unsigned sharedKiB = 64;
};

constexpr Chip kChips[] = {
    {.name = "gfx90a", .waveSize = 64, .matrix = &kCdna2, .processors = 104},
    {.name = "gfx942", .waveSize = 64, .matrix = &kCdna2, .processors = 304},
    {.name = "gfx950", .waveSize = 64, .matrix = &kCdna4, .processors = 256, .sharedKiB = 160},
    {.name = "gfx1100", .waveSize = 32, .matrix = &kRdna3, .processors = 96},
    {.name = "gfx1151", .waveSize = 32, .matrix = &kRdna3, .processors = 40},
    {.name = "gfx1201", .waveSize = 32, .matrix = &kRdna4, .processors = 64},
};

/// LLVM's default, version 6, needs ROCm 6.3.
constexpr unsigned kCodeObjectVersion = 500;

class AmdgpuTarget : public GpuTarget {
public:
  explicit AmdgpuTarget(const Chip &chip)
      : GpuTarget(chip.name.str(), machineOf(chip)), chip(chip) {}

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    return fly::createTargetMachine("amdgcn-amd-amdhsa", identity,
                                    "+wavefrontsize" + std::to_string(machine.waveSize));
  }

  std::string prepare(llvm::Function &entry, unsigned blockThreads) const override {
    entry.setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    entry.addFnAttr("amdgpu-flat-work-group-size", llvm::formatv("{0},{0}", blockThreads).str());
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

  Value matrixStep(Builder &b, MatrixStepOp step) const override {
    const Matrix &matrix = *chip.matrix;
    Type element = step.getElement();
    StringRef name = element.isBF16() ? matrix.forBFloat : matrix.forHalf;
    if (element.isBF16() && !matrix.takesBFloat)
      element = b.getI16Type();
    SmallVector<Value> operands;
    for (Value words : {step.getWeights(), step.getActivations()})
      operands.push_back(
          LLVM::BitcastOp::create(b, Builder::withLanes(element, matrix.unit.depth), words));
    operands.push_back(step.getSums());
    // MFMA's three modifiers, which would broadcast between lanes.
    if (name.starts_with("mfma"))
      operands.append(3, b.integer(b.getI32Type(), 0));
    return b.intrinsic(("llvm.amdgcn." + name).str(), step.getType(), operands);
  }

private:
  static Machine machineOf(const Chip &chip) {
    Machine machine = gpuMachine(chip.waveSize, /*accessAlignment=*/1);
    machine.matrixUnit = chip.matrix->unit;
    machine.processors = chip.processors;
    machine.sharedBytes = chip.sharedKiB << 10;
    return machine;
  }

  const Chip &chip;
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
