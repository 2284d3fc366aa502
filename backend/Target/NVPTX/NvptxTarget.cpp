#include "Target/NVPTX/NvptxTarget.h"

#include "Target/Codegen.h"
#include "Target/GpuTarget.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

struct Chip {
  StringLiteral name;
  unsigned capability;
  /// The oldest PTX that has all we use, so that old drivers load it.
  unsigned ptxVersion;
};

constexpr Chip kChips[] = {
    {.name = "sm_80", .capability = 80, .ptxVersion = 78},
    {.name = "sm_86", .capability = 86, .ptxVersion = 78},
    {.name = "sm_89", .capability = 89, .ptxVersion = 78},
    {.name = "sm_90", .capability = 90, .ptxVersion = 78},
    {.name = "sm_100", .capability = 100, .ptxVersion = 86},
    {.name = "sm_120", .capability = 120, .ptxVersion = 87},
};

/// A trap would surface as an illegal instruction. This prints the cause, as eager's assertion
/// does.
void replaceTrapsWithAssertions(llvm::Function &entry) {
  llvm::Module &module = *entry.getParent();
  llvm::Function *trap = module.getFunction("llvm.trap");
  if (!trap)
    return;
  llvm::IRBuilder<> builder(&entry.getEntryBlock());
  auto text = [&](StringRef contents) {
    return llvm::ConstantExpr::getAddrSpaceCast(
        builder.CreateGlobalString(contents, "message", /*AddressSpace=*/1), builder.getPtrTy());
  };
  llvm::Value *arguments[] = {text("index out of range"), text("fly-torch"), builder.getInt32(0),
                              text(entry.getName()), builder.getInt64(1)};
  llvm::FunctionCallee fail = module.getOrInsertFunction(
      "__assertfail", builder.getVoidTy(), builder.getPtrTy(), builder.getPtrTy(),
      builder.getInt32Ty(), builder.getPtrTy(), builder.getInt64Ty());
  for (llvm::User *user : llvm::make_early_inc_range(trap->users())) {
    builder.SetInsertPoint(cast<llvm::Instruction>(user));
    builder.CreateCall(fail, arguments);
    cast<llvm::Instruction>(user)->eraseFromParent();
  }
}

class NvptxTarget : public GpuTarget {
public:
  explicit NvptxTarget(const Chip &chip)
      : GpuTarget(chip.name.str(), gpuMachine(/*waveSize=*/32, /*accessAlignment=*/16)),
        chip(chip) {}

  std::optional<SmallVector<Value>> lower(Builder &b, Operation *op) const override {
    auto round = dyn_cast<arith::TruncFOp>(op);
    if (round && elementBits(round.getType()) == 16 && laneCount(round.getType()) % 2 == 0)
      return SmallVector<Value>{roundInPairs(b, round)};
    return GpuTarget::lower(b, op);
  }

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return fly::createTargetMachine("nvptx64-nvidia-cuda", chip.name,
                                    "+ptx" + std::to_string(chip.ptxVersion));
  }

  std::string prepare(llvm::Function &entry) const override {
    entry.setCallingConv(llvm::CallingConv::PTX_Kernel);
    entry.addFnAttr("nvvm.maxntid", std::to_string(machine.blockThreads));
    replaceTrapsWithAssertions(entry);
    return ("function(nvvm-intr-range)," + kFunctionPasses).str();
  }

  /// The driver assembles PTX for the device.
  std::string emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const override {
    return emitCode(module, targetMachine, llvm::CodeGenFileType::AssemblyFile);
  }

  Value permuteBytes(Builder &b, Value low, Value high, Value selector) const override {
    return b.intrinsic("llvm.nvvm.prmt", b.getI32Type(), {low, high, selector});
  }
  unsigned selectorSpacing() const override { return 4; }

protected:
  Value threadId(Builder &b) const override {
    return b.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x", b.getI32Type());
  }
  Value blockId(Builder &b, char axis) const override {
    return b.intrinsic(std::string("llvm.nvvm.read.ptx.sreg.ctaid.") + axis, b.getI32Type());
  }
  void barrier(Builder &b) const override {
    b.intrinsic("llvm.nvvm.barrier.cta.sync.aligned.all", Type(), b.integer(b.getI32Type(), 0));
  }
  Value shuffleXor(Builder &b, Value value, int64_t mask) const override {
    Type i32 = b.getI32Type();
    return b.intrinsic("llvm.nvvm.shfl.sync.bfly.i32", i32,
                       {b.integer(i32, -1), value, b.integer(i32, mask), b.integer(i32, 31)});
  }

private:
  static Value roundInPairs(Builder &b, arith::TruncFOp round) {
    Type half = getElementTypeOrSelf(round.getType());
    StringRef name = half.isBF16() ? "llvm.nvvm.ff2bf16x2.rn" : "llvm.nvvm.ff2f16x2.rn";
    SmallVector<Value> lanes;
    for (unsigned lane = 0; lane < laneCount(round.getType()); lane += 2) {
      Value pair = b.intrinsic(name, Builder::withLanes(half, 2),
                               {b.lane(round.getIn(), lane + 1), b.lane(round.getIn(), lane)});
      lanes.append({b.lane(pair, 0), b.lane(pair, 1)});
    }
    return b.fromLanes(lanes);
  }

  const Chip &chip;
};

} // namespace

std::unique_ptr<Target> createNvptxTarget(StringRef chip) {
  unsigned capability = 0;
  if (!chip.consume_front("sm_") || chip.rtrim("af").getAsInteger(10, capability))
    return nullptr;
  // PTX runs on every later chip.
  for (const Chip &known : llvm::reverse(kChips))
    if (known.capability <= capability && capability < 200)
      return std::make_unique<NvptxTarget>(known);
  return nullptr;
}

SmallVector<StringRef> knownNvptxChips() {
  return llvm::map_to_vector(kChips, [](const Chip &chip) -> StringRef { return chip.name; });
}

} // namespace fly
