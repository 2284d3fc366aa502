#include "Target/NVPTX/NvptxTarget.h"

#include "Runtime/KernelBinary.h"
#include "Target/Codegen.h"
#include "Target/GpuTarget.h"
#include "Target/NVPTX/BulkCopies.h"
#include "Target/NVPTX/Nvvm.h"
#include "Target/NVPTX/Operands.h"
#include "Target/NVPTX/TensorCores.h"
#include "Target/NVPTX/WideNegations.h"
#include "Target/Portable.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

constexpr StringLiteral kTuring[] = {"turing"}, kAmpere[] = {"mma"}, kAda[] = {"mma", "ada"},
                        kHopper[] = {"mma", "ada", "wgmma"};
/// It brought `mma` for 8-bit floats, and `wgmma` for bytes of mixed signs.
constexpr unsigned kNarrowPtxVersion = 84;

constexpr StringLiteral kResidentsAttribute = "nvvm.minctasm";

struct Chip {
  StringLiteral name;
  unsigned capability;
  /// The oldest PTX that has all we use, so that old drivers load it.
  unsigned ptxVersion;
  ArrayRef<StringLiteral> matrix = kAmpere;
  /// Of the largest common card. A device tells its own.
  unsigned processors, sharedKiB;
  /// As `Machine` has them.
  unsigned wavesInSimd, lanesInCycle = 128, matrixTermsInCycle;
  double bytesInCycle;

  /// PTX that uses it runs on no later chip.
  bool hasWgmma() const { return llvm::is_contained(matrix, "wgmma"); }
  /// With it come the instructions that round two values at once.
  bool hasBFloat() const { return capability >= 80; }
};

// clang-format off
constexpr Chip kChips[] = {
    {.name = "sm_75", .capability = 75, .ptxVersion = 78, .matrix = kTuring, .processors = 68,
     .sharedKiB = 64, .wavesInSimd = 8, .lanesInCycle = 64, .matrixTermsInCycle = 256,
     .bytesInCycle = 5.9},
    {.name = "sm_80", .capability = 80, .ptxVersion = 78, .processors = 108, .sharedKiB = 163,
     .wavesInSimd = 16, .lanesInCycle = 64, .matrixTermsInCycle = 1024, .bytesInCycle = 13.4},
    {.name = "sm_86", .capability = 86, .ptxVersion = 78, .processors = 82, .sharedKiB = 99,
     .wavesInSimd = 12, .matrixTermsInCycle = 256, .bytesInCycle = 6.7},
    {.name = "sm_89", .capability = 89, .ptxVersion = 81, .matrix = kAda, .processors = 128,
     .sharedKiB = 99, .wavesInSimd = 12, .matrixTermsInCycle = 256, .bytesInCycle = 3.1},
    {.name = "sm_90", .capability = 90, .ptxVersion = 80, .matrix = kHopper, .processors = 132,
     .sharedKiB = 227, .wavesInSimd = 16, .matrixTermsInCycle = 2048, .bytesInCycle = 12.9},
    {.name = "sm_100", .capability = 100, .ptxVersion = 86, .matrix = kAda, .processors = 148,
     .sharedKiB = 227, .wavesInSimd = 16, .matrixTermsInCycle = 2048, .bytesInCycle = 27.5},
    {.name = "sm_120", .capability = 120, .ptxVersion = 87, .matrix = kAda, .processors = 170,
     .sharedKiB = 99, .wavesInSimd = 12, .matrixTermsInCycle = 256, .bytesInCycle = 4.4},
};
// clang-format on

/// Shared memory past the static limit has to be declared without a size, and sized at launch.
void makeLargeSharedMemoryDynamic(llvm::Module &module) {
  for (llvm::GlobalVariable &global : llvm::make_early_inc_range(module.globals())) {
    if (global.getAddressSpace() != kSharedAddressSpace ||
        global.getValueType()->getArrayNumElements() <= runtime::kCudaStaticSharedBytes)
      continue;
    auto *type = llvm::ArrayType::get(global.getValueType()->getArrayElementType(), 0);
    auto *dynamic = new llvm::GlobalVariable(
        module, type, /*isConstant=*/false, llvm::GlobalValue::ExternalLinkage, nullptr,
        "dynamic_shared", &global, llvm::GlobalValue::NotThreadLocal, kSharedAddressSpace);
    dynamic->setAlignment(global.getAlign());
    global.replaceAllUsesWith(dynamic);
    global.eraseFromParent();
  }
}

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

bool needsNarrowPtx(llvm::Module &module) {
  auto needs = [](llvm::Instruction &each) {
    auto *call = dyn_cast<llvm::CallInst>(&each);
    if (auto *assembly = call ? dyn_cast<llvm::InlineAsm>(call->getCalledOperand()) : nullptr)
      return assembly->getAsmString().contains("s8.u8") ||
             assembly->getAsmString().contains("u8.s8");
    return call &&
           call->getCalledOperand()->getName().starts_with("llvm.nvvm.mma.m16n8k32.row.col.f32");
  };
  return llvm::any_of(
      module, [&](llvm::Function &each) { return llvm::any_of(llvm::instructions(each), needs); });
}

class NvptxTarget : public GpuTarget {
public:
  explicit NvptxTarget(const Chip &chip)
      : GpuTarget(chip.name.str(), machineOf(chip)), chip(chip) {}

  void registerDialects(DialectRegistry &registry) const override {
    Target::registerDialects(registry);
    nvvm::registerDialect(registry);
  }

  std::optional<SmallVector<Value>> lower(Builder &b, Operation *op) const override {
    auto round = dyn_cast<arith::TruncFOp>(op);
    if (round && chip.hasBFloat() && elementBits(round.getType()) == 16 &&
        laneCount(round.getType()) % 2 == 0)
      return SmallVector<Value>{roundInPairs(b, round)};
    auto lookup = dyn_cast<LookupOp>(op);
    if (Value entries = lookup && chip.capability >= 89 ? convertFloat8(b, lookup) : Value())
      return SmallVector<Value>{entries};
    if (auto fma = dyn_cast<FmaPairOp>(op))
      return SmallVector<Value>{fmaPair(b, fma)};
    if (auto dot = dyn_cast<DotOp>(op))
      return SmallVector<Value>{nvvm::dotOfBytes(
          b, dot.getWeights(), dot.readsAs(dot.getWeightRange(), true), dot.getActivations(),
          dot.readsAs(dot.getActivationRange(), true), dot.getSums())};
    if (auto wait = dyn_cast<MatrixWaitOp>(op))
      return SmallVector<Value>{waitForWgmma(b, wait)};
    if (isa<MatrixFenceOp>(op)) {
      nvvm::fenceSharedWrites(b);
      return SmallVector<Value>();
    }
    if (isa<AwaitEarlierOp, AdmitNextOp>(op)) {
      (isa<AdmitNextOp>(op) ? nvvm::launchDependents : nvvm::waitForEarlierGrids)(b);
      return SmallVector<Value>();
    }
    if (auto role = dyn_cast<RoleOp>(op); role && chip.hasWgmma()) {
      takeRole(b, role);
      return SmallVector<Value>();
    }
    if (auto uniform = dyn_cast<UniformOp>(op))
      return SmallVector<Value>{nvvm::readFirstLane(b, uniform.getValue())};
    return GpuTarget::lower(b, op);
  }

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return machineFor(chip.ptxVersion);
  }

  std::string prepare(llvm::Function &entry, unsigned blockThreads) const override {
    entry.setCallingConv(llvm::CallingConv::PTX_Kernel);
    entry.addFnAttr("nvvm.maxntid", std::to_string(blockThreads));
    // Without this the assembler may answer a shortage of registers by using only 32.
    if (!entry.hasFnAttribute(kResidentsAttribute))
      entry.addFnAttr(kResidentsAttribute, "1");
    makeLargeSharedMemoryDynamic(*entry.getParent());
    replaceTrapsWithAssertions(entry);
    return ("function(nvvm-intr-range)," + kFunctionPasses).str();
  }

  /// The driver assembles PTX for the device.
  std::string emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const override {
    return emitAssembly(module, targetMachine);
  }

  std::string emitAssembly(llvm::Module &module,
                           llvm::TargetMachine &targetMachine) const override {
    std::unique_ptr<llvm::TargetMachine> newer;
    if (chip.ptxVersion < kNarrowPtxVersion && needsNarrowPtx(module))
      newer = machineFor(kNarrowPtxVersion);
    llvm::TargetMachine &chosen = newer ? *newer : targetMachine;
    return emitCode(module, chosen, llvm::CodeGenFileType::AssemblyFile,
                    createWideNegationsPass(chosen));
  }

  Value permuteBytes(Builder &b, Value low, Value high, Value selector) const override {
    return nvvm::permuteBytes(b, low, high, selector);
  }

  /// Neither NVVM nor LLVM has a load with this cache policy.
  Value readOnce(Builder &b, ReadOp read, Value address) const override {
    if (totalBits(read.getType()) != 128)
      return {};
    std::string text = "ld.global.L1::evict_first.v4.b32 " + operandList(0, 4) + ", [$4];";
    return structToVector(b, b.assembly(text, "=r,=r,=r,=r,l", structLike(read.getType()), address,
                                        /*hasEffects=*/true));
  }

  Value startMatrix(Builder &b, MatrixStartOp op, Value activations) const override {
    return startWgmma(b, op, activations);
  }

  bool lowerTransfer(Builder &b, Operation *op, AddressOf addressOf) const override {
    return (machine.copiesInBulk && lowerBulkCopies(b, op, addressOf)) ||
           GpuTarget::lowerTransfer(b, op, addressOf);
  }

  /// The assembler would not merge two ops that each have a constant, and NVVM has no lop3.
  Value maskAndFlip(Builder &b, Value word, Value mask, Value flip) const override {
    APInt earlier, bits;
    // LLVM cannot see that assembly makes an earlier mask needless.
    if (auto masked = word.getDefiningOp<arith::AndIOp>();
        masked && matchPattern(masked.getRhs(), m_ConstantInt(&earlier)) &&
        matchPattern(mask, m_ConstantInt(&bits)) && bits.isSubsetOf(earlier))
      word = masked.getLhs();
    return b.assembly("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", b.getI32Type(),
                      {word, mask, flip});
  }

protected:
  Value threadId(Builder &b) const override { return nvvm::threadId(b); }
  Value blockId(Builder &b, char axis) const override { return nvvm::blockId(b, axis); }
  void barrier(Builder &b, std::optional<uint32_t> threads) const override {
    nvvm::barrier(b, threads);
  }
  Value shuffleXor(Builder &b, Value value, int64_t mask) const override {
    return nvvm::shuffleXor(b, value, mask);
  }

  Value matrixStep(Builder &b, MatrixStepOp step) const override { return emitMma(b, step); }

  void startCopy(Builder &b, CopyStartOp op, Value from, Value to, Value inWave) const override {
    auto own = [&](Value start) -> Value {
      for (Value bytes : {inWave, b.integer(b.getI32Type(), op.getDisplacement())})
        start = LLVM::GEPOp::create(b, start.getType(), b.getI8Type(), start, bytes);
      return start;
    };
    Value source = own(from);
    nvvm::startCopy(b, own(to), source, op.getBytes());
  }
  void waitForCopies(Builder &b) const override { nvvm::waitForCopies(b); }
  StringRef deviceScope() const override { return "device"; }

private:
  std::unique_ptr<llvm::TargetMachine> machineFor(unsigned ptxVersion) const {
    return fly::createTargetMachine("nvptx64-nvidia-cuda",
                                    (chip.name + (chip.hasWgmma() ? "a" : "")).str(),
                                    "+ptx" + std::to_string(ptxVersion));
  }

  static Machine machineOf(const Chip &chip) {
    Machine machine = gpuMachine(/*waveSize=*/32, /*accessAlignment=*/16);
    machine.matrixFeatures = chip.matrix;
    machine.computesBFloatPairs = machine.roundsToBFloat = chip.hasBFloat();
    machine.putsReadsOff = true;
    machine.dotBytes = machine.selectorSpacing = 4;
    machine.overlapsLaunches = machine.copiesInBulk = chip.capability >= 90;
    machine.copyBytes = chip.capability >= 80 ? 16 : 0;
    machine.processors = chip.processors;
    machine.sharedBytes = chip.sharedKiB << 10;
    machine.wavesInSimd = chip.wavesInSimd;
    machine.lanesInCycle = chip.lanesInCycle;
    machine.matrixTermsInCycle = chip.matrixTermsInCycle;
    machine.bytesInCycle = chip.bytesInCycle;
    return machine;
  }

  void takeRole(Builder &b, RoleOp role) const {
    int64_t consumers = role.getConsumers(), residents = role.getResidents();
    int64_t most = machine.consumerRegisters(consumers, residents);
    // The assembler works out from this what each thread starts with.
    role->getParentOfType<LLVM::LLVMFuncOp>()->setAttr(kResidentsAttribute,
                                                       role.getResidentsAttr());
    if (most > machine.registersAtStart(consumers + Machine::kProducers, residents))
      nvvm::setRegisters(b, role.getProduces() ? Machine::kProducerRegisters : most,
                         role.getProduces());
  }

  /// NVVM has no op for this, and LLVM's own fma would be taken apart with the other vectors.
  static Value fmaPair(Builder &b, FmaPairOp fma) {
    Type half = fma.getElement();
    auto operands =
        llvm::map_to_vector(fma->getOperands(), [&](Value word) { return asPair(b, word, half); });
    Value pair = b.intrinsic(half.isBF16() ? "llvm.nvvm.fma.rn.bf16x2" : "llvm.nvvm.fma.rn.f16x2",
                             operands.front().getType(), operands);
    return LLVM::BitcastOp::create(b, b.getI32Type(), pair);
  }

  /// Null unless the table has the values of an 8-bit float, and its codes are stored bytes.
  static Value convertFloat8(Builder &b, LookupOp lookup) {
    std::optional<Conversion> conversion =
        findFloatConversion({CodeFormat::E4M3, CodeFormat::E5M2}, floatEntries(lookup.getTable()));
    auto unpack = lookup.getCodes().getDefiningOp<UnpackOp>();
    if (!conversion || conversion->scale != 1 || !unpack || unpack.getWidth() != 8)
      return {};
    Type float8 = conversion->format == CodeFormat::E4M3 ? Type(b.getType<Float8E4M3FNType>())
                                                         : b.getType<Float8E5M2Type>();
    Value values = b.fromLanes(llvm::map_to_vector(unpack.getPositions(), [&](int64_t bit) {
      unsigned half = bit / 8 % 2;
      Value codes = b.resize(extractBits(b, unpack, bit - 8 * int64_t(half), 16), 16);
      Value pair = nvvm::widenFloat8Pair(b, codes, float8);
      return arith::ExtFOp::create(b, b.getF32Type(), b.lane(pair, half)).getResult();
    }));
    Value bits = elementBits(lookup.getType()) == 16 ? b.topHalves(values) : b.asBits(values);
    return b.bitcast(bits, getElementTypeOrSelf(lookup.getType()));
  }

  static Value roundInPairs(Builder &b, arith::TruncFOp round) {
    Type half = getElementTypeOrSelf(round.getType());
    SmallVector<Value> lanes;
    for (unsigned lane = 0; lane < laneCount(round.getType()); lane += 2) {
      Value second = b.lane(round.getIn(), lane + 1);
      Value pair = nvvm::roundPair(b, b.lane(round.getIn(), lane), second, half);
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
    if (known.hasWgmma() ? known.capability == capability
                         : known.capability <= capability && capability < 200)
      return std::make_unique<NvptxTarget>(known);
  return nullptr;
}

SmallVector<StringRef> knownNvptxChips() {
  return llvm::map_to_vector(kChips, [](const Chip &chip) -> StringRef { return chip.name; });
}

} // namespace fly
