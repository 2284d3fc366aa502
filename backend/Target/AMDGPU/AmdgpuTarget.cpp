#include "Target/AMDGPU/AmdgpuTarget.h"

#include "Support/Linker.h"
#include "Target/AMDGPU/Chips.h"
#include "Target/AMDGPU/Lookups.h"
#include "Target/AMDGPU/Rocdl.h"
#include "Target/Codegen.h"
#include "Target/GpuTarget.h"
#include "Target/Portable.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/MDBuilder.h"
#include "llvm/Support/TargetSelect.h"

namespace fly {
namespace {

/// LLVM's default, version 6, needs ROCm 6.3.
constexpr unsigned kCodeObjectVersion = 500;

/// LLVM selects a multiply-add with +0 for a product that is rounded to `f16`, which turns -0 into
/// +0. This runs last, as its optimiser would fold our own addend away.
llvm::Module &keepingNegativeZeros(llvm::Module &module) {
  for (llvm::Function &function : module) {
    for (llvm::Instruction &round : llvm::instructions(function)) {
      if (!isa<llvm::FPTruncInst>(round) || !round.getType()->getScalarType()->isHalfTy())
        continue;
      auto *product = dyn_cast<llvm::BinaryOperator>(round.getOperand(0));
      if (!product || product->getOpcode() != llvm::Instruction::FMul)
        continue;
      llvm::Value *zero = llvm::ConstantFP::getNegativeZero(product->getType());
      round.setOperand(0, llvm::IRBuilder<>(&round).CreateFMA(product->getOperand(0),
                                                              product->getOperand(1), zero));
    }
  }
  return module;
}

/// LLVM would wait for every copy into LDS before any read of it, though they use different
/// buffers.
void keepCopiesApartFromReads(llvm::Function &entry) {
  llvm::MDBuilder builder(entry.getContext());
  llvm::MDNode *domain = builder.createAliasScopeDomain("shared");
  auto scope = [&](StringRef name) {
    return llvm::MDNode::get(entry.getContext(), builder.createAliasScope(name, domain));
  };
  auto mark = [](llvm::Instruction &access, llvm::MDNode *own, llvm::MDNode *other) {
    access.setMetadata(llvm::LLVMContext::MD_alias_scope, own);
    access.setMetadata(llvm::LLVMContext::MD_noalias, other);
  };
  const llvm::Function *copy =
      entry.getParent()->getFunction("llvm.amdgcn.raw.ptr.buffer.load.lds");
  if (!copy)
    return;
  for (llvm::Instruction &each : llvm::instructions(entry)) {
    if (auto *call = dyn_cast<llvm::CallInst>(&each); call && call->getCalledFunction() == copy)
      mark(each, scope("copies"), scope("reads"));
    if (auto *load = dyn_cast<llvm::LoadInst>(&each);
        load && load->getPointerAddressSpace() == kSharedAddressSpace)
      mark(each, scope("reads"), scope("copies"));
  }
}

class AmdgpuTarget : public GpuTarget {
public:
  explicit AmdgpuTarget(const amd::Chip &chip)
      : GpuTarget(chip.name.str(), machineOf(chip)), chip(chip) {}

  void registerDialects(DialectRegistry &registry) const override {
    Target::registerDialects(registry);
    rocdl::registerDialect(registry);
  }

  std::optional<SmallVector<Value>> lower(Builder &b, Operation *op) const override {
    if (auto await = dyn_cast<AwaitOp>(op)) {
      // A use that emits nothing, so that LLVM counts the reads and places the wait.
      Value bits = await.getValue();
      b.assembly("", "v", Type(), b.resize(bits, 32), /*hasEffects=*/true);
      return SmallVector<Value>();
    }
    if (auto priority = dyn_cast<PriorityOp>(op)) {
      rocdl::setPriority(b, priority.getRaised());
      return SmallVector<Value>();
    }
    Value result =
        llvm::TypeSwitch<Operation *, Value>(op)
            .Case([&](UniformOp uniform) { return rocdl::readFirstLane(b, uniform.getValue()); })
            .Case([&](LookupOp lookup) {
              Value entries = lookUpByConversion(b, lookup, *this);
              return entries ? entries : lookUpAcrossWave(b, lookup, threadId(b));
            })
            .Case([&](FmaPairOp fma) {
              Value pair = multiplyAdd(b, fma);
              return LLVM::BitcastOp::create(b, fma.getType(), pair);
            })
            .Case([&](DotPairOp dot) -> Value {
              if (!machine.hasDot(dot.getElement()))
                return {};
              // ROCDL has no op for this.
              auto operands = asPairs(b, {dot.getA(), dot.getB()}, dot.getElement());
              operands.append({dot.getSum(), b.integer(b.getI1Type(), 0)});
              return b.intrinsic(dot.getElement().isBF16() ? "llvm.amdgcn.fdot2.f32.bf16"
                                                           : "llvm.amdgcn.fdot2",
                                 dot.getType(), operands);
            })
            .Case([&](DotOp dot) { return machine.dotBytes != 0 ? dotOfBytes(b, dot) : Value(); })
            .Case([&](math::FmaOp fma) {
              if (chip.family.issuesTwo)
                return withoutLiteral(b, fma);
              return chip.family.computesFloatPairs ? inPairs<LLVM::VPFmaOp>(b, op) : Value();
            })
            .Case([&](arith::TruncFOp round) {
              bool hasPair = machine.roundsToBFloat && elementBits(round.getIn().getType()) == 32;
              return hasPair ? inPairs<LLVM::VPFPTruncOp>(b, op) : Value();
            })
            .Default(Value());
    return result ? SmallVector<Value>{result} : GpuTarget::lower(b, op);
  }

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    return fly::createTargetMachine("amdgcn-amd-amdhsa", chip.name,
                                    "+wavefrontsize" + std::to_string(machine.waveSize));
  }

  std::string prepare(llvm::Function &entry, unsigned blockThreads) const override {
    entry.setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    entry.addFnAttr("amdgpu-flat-work-group-size", llvm::formatv("{0},{0}", blockThreads).str());
    // A second wave hides the first one's waits.
    entry.addFnAttr("amdgpu-waves-per-eu", "2");
    entry.addFnAttr("uniform-work-group-size", "true");
    entry.getParent()->addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version",
                                     kCodeObjectVersion);
    keepCopiesApartFromReads(entry);
    // A loop that tests first would get copies of its sums on the way out. The attributor finds
    // that the kernel needs none of the hidden arguments.
    return (kFunctionPasses + ",function(loop(loop-rotate),simplifycfg),amdgpu-attributor").str();
  }

  std::string emitAssembly(llvm::Module &module,
                           llvm::TargetMachine &targetMachine) const override {
    return Target::emitAssembly(keepingNegativeZeros(module), targetMachine);
  }

  std::string emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const override {
    return linkSharedObject(Target::emitBinary(keepingNegativeZeros(module), targetMachine));
  }

  /// ROCDL has no op for this.
  Value permuteBytes(Builder &b, Value low, Value high, Value selector) const override {
    return b.intrinsic("llvm.amdgcn.perm", b.getI32Type(), {high, low, selector});
  }
  /// LLVM would spread a constant mask over each of its uses, and keeps `v_and_or_b32` for operands
  /// that are in registers.
  Value maskAndFlip(Builder &b, Value word, Value mask, Value flip) const override {
    APInt kept, flipped;
    if (!matchPattern(mask, m_ConstantInt(&kept)) || !matchPattern(flip, m_ConstantInt(&flipped)))
      return GpuTarget::maskAndFlip(b, word, mask, flip);
    Value masked = b.bitAnd(word, inRegister(b, mask, 's'));
    if (kept.intersects(flipped) || flipped.isZero())
      return b.bitXor(masked, flip);
    return b.bitOr(masked, inRegister(b, flip, 'v'));
  }

protected:
  Value threadId(Builder &b) const override { return rocdl::threadId(b); }
  Value blockId(Builder &b, char axis) const override { return rocdl::blockId(b, axis); }
  void barrier(Builder &b, std::optional<uint32_t> threads) const override {
    if (threads)
      fail("{0} has no barrier for a part of a block", identity);
    rocdl::barrier(b);
  }
  Value shuffleXor(Builder &b, Value value, int64_t mask) const override {
    if (mask < 32)
      return rocdl::shuffleXor(b, value, mask);
    Value source = b.bitXor(b.bitAnd(threadId(b), machine.waveSize - 1), mask);
    return rocdl::readLane(b, value, b.mul(source, 4));
  }

  Value matrixStep(Builder &b, MatrixStepOp step) const override {
    const MatrixInstruction &row = step.getRow();
    // MFMA's bytes have signs.
    auto partsOf = [&](Value words, TypeGetter type) {
      bool isUnsigned = type(b.getContext()).isUnsignedInteger();
      return asSignedBytes(b, words, !isUnsigned || !row.op.starts_with("rocdl.mfma"));
    };
    Value sums = step.getSums();
    for (Value weights : partsOf(step.getWeights(), row.weights))
      for (Value activations : partsOf(step.getActivations(), row.activations))
        sums = rocdl::multiply(b, row, {weights, activations, sums}, step.getScales(),
                               step.getScaleByte());
    return sums;
  }

  void startCopy(Builder &b, CopyStartOp op, Value from, Value to, Value inWave) const override {
    rocdl::startCopy(b, to, from, op.getDisplacement(), inWave, op.getBytes());
  }
  void waitForCopies(Builder &b) const override { rocdl::waitForReads(b); }
  StringRef deviceScope() const override { return "agent"; }
  void orderDeviceMemory(Builder &b, LLVM::AtomicOrdering ordering) const override {
    LLVM::FenceOp::create(b, ordering, deviceScope());
  }

private:
  static Machine machineOf(const amd::Chip &chip) {
    const amd::Family &family = chip.family;
    Machine machine = gpuMachine(family.waveSize, /*accessAlignment=*/1);
    machine.matrixFeatures = family.matrix;
    // Where a line has one slot, both halves of the wave decode the same weights.
    for (const MatrixInstruction &row : allMatrixInstructions())
      if (machine.has(row) && row.unit.slots == 1)
        machine.dotColumns = 4;
    machine.dotsHalves = family.dotsHalves;
    machine.dotBytes = family.dotsHalves ? 4 : 0;
    machine.selectorSpacing = 8;
    machine.dotsBFloats = family.dotsBFloats;
    machine.roundsToBFloat = family.roundsPairs;
    machine.conversions = family.conversions;
    machine.looksUpAcrossWave = true;
    machine.processors = chip.computeUnits;
    machine.sharedBytes = family.sharedKiB << 10;
    machine.registerFile = chip.registerKiB << 8;
    machine.simds = family.simds;
    machine.wavesInSimd = family.wavesInSimd;
    machine.lanesInCycle = 64;
    machine.matrixTermsInCycle = family.matrixTermsInCycle;
    machine.sharedBytesInCycle = family.sharedBytesInCycle;
    machine.copyBytes = family.copyBytes;
    machine.multipliesOnLanes = !llvm::is_contained(family.matrix, "cdna");
    machine.bytesInCycle = chip.gigabytesInSecond / chip.gigahertz / chip.computeUnits;
    return machine;
  }

  /// ROCDL has no op for these.
  Value dotOfBytes(Builder &b, DotOp dot) const {
    Value weights = b.regroup(dot.getWeights(), 32),
          activations = b.regroup(dot.getActivations(), 32), sum = dot.getSums();
    bool signedWeights = dot.readsAs(dot.getWeightRange(), true),
         signedActivations = dot.readsAs(dot.getActivationRange(), true);
    auto flag = [&](bool value) { return b.integer(b.getI1Type(), value); };
    if (!signedWeights && !signedActivations)
      return b.intrinsic("llvm.amdgcn.udot4", sum.getType(),
                         {weights, activations, sum, flag(false)});
    if (chip.family.dotsAnySigns)
      return b.intrinsic(
          "llvm.amdgcn.sudot4", sum.getType(),
          {flag(signedWeights), weights, flag(signedActivations), activations, sum, flag(false)});
    for (Value left : asSignedBytes(b, weights, signedWeights))
      for (Value right : asSignedBytes(b, activations, signedActivations))
        sum = b.intrinsic("llvm.amdgcn.sdot4", sum.getType(), {left, right, sum, flag(false)});
    return sum;
  }

  static SmallVector<Value> asPairs(Builder &b, ValueRange words, Type half) {
    return llvm::map_to_vector(words, [&](Value word) { return asPair(b, word, half); });
  }

  /// RDNA issues two ops at once only if they have one literal between them, so a constant factor
  /// goes into a register. Null if there is none, or if LLVM can make a plain multiply of the op.
  static Value withoutLiteral(Builder &b, math::FmaOp fma) {
    std::optional<APInt> bits = splatValue(fma.getB());
    if (!bits || bits->getBitWidth() != 32 || splatValue(fma.getC()))
      return {};
    Value factor = inRegister(b, b.constant(b.getF32Type(), *bits), 's');
    return math::FmaOp::create(b, fma.getA(), b.broadcast(factor, laneCount(fma.getType())),
                               fma.getC());
  }

  /// Without the multiply, if it is by 1 or -1.
  static Value multiplyAdd(Builder &b, FmaPairOp fma) {
    SmallVector<Value> pairs = asPairs(b, fma->getOperands(), fma.getElement());
    Type type = pairs.front().getType();
    APInt factor;
    if (fma.getElement().isF16() && matchPattern(fma->getOperand(1), m_ConstantInt(&factor)) &&
        (factor == 0x3C003C00 || factor == 0xBC00BC00))
      return factor.isNegative() ? packed<LLVM::VPFSubOp>(b, type, {pairs[2], pairs[0]})
                                 : packed<LLVM::VPFAddOp>(b, type, {pairs[2], pairs[0]});
    return packed<LLVM::VPFmaOp>(b, type, pairs);
  }

  /// An op on two lanes. In its predicated form it is not taken apart with other vectors.
  template <typename Predicated>
  static Value packed(Builder &b, Type type, SmallVector<Value> operands) {
    operands.append(
        {b.integer(Builder::withLanes(b.getI1Type(), 2), 1), b.integer(b.getI32Type(), 2)});
    return Predicated::create(b, TypeRange(type), operands);
  }

  /// Null for an odd number of lanes.
  template <typename Predicated>
  static Value inPairs(Builder &b, Operation *op) {
    Type type = op->getResult(0).getType();
    if (laneCount(type) % 2 != 0)
      return {};
    auto pairAt = [&](Value operand, unsigned lane) {
      Value two = b.slice(operand, lane, 2);
      if (!operand.getDefiningOp<vector::BroadcastOp>())
        return two;
      // Of one value LLVM makes a pair with any register, and then waits for a read into that one.
      return inRegister(b, b.slice(operand, 0, 2), 'v');
    };
    SmallVector<Value> lanes;
    for (unsigned lane = 0; lane < laneCount(type); lane += 2) {
      Value pair = packed<Predicated>(
          b, Builder::withLanes(getElementTypeOrSelf(type), 2),
          llvm::map_to_vector(op->getOperands(), [&](Value each) { return pairAt(each, lane); }));
      lanes.append({b.lane(pair, 0), b.lane(pair, 1)});
    }
    return b.fromLanes(lanes);
  }

  const amd::Chip &chip;
};

} // namespace

std::unique_ptr<Target> createAmdgpuTarget(StringRef chip) {
  for (const amd::Chip &known : amd::kChips)
    if (known.name == chip)
      return std::make_unique<AmdgpuTarget>(known);
  return nullptr;
}

SmallVector<StringRef> knownAmdgpuChips() {
  return llvm::map_to_vector(amd::kChips,
                             [](const amd::Chip &chip) -> StringRef { return chip.name; });
}

} // namespace fly
