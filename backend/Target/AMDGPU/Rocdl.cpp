#include "Target/AMDGPU/Rocdl.h"

#include "mlir/Dialect/LLVMIR/ROCDLDialect.h"
#include "mlir/Target/LLVMIR/Dialect/ROCDL/ROCDLToLLVMIRTranslation.h"

namespace fly::rocdl {
namespace {

Value word(ImplicitLocOpBuilder &b, int64_t bits) {
  return arith::ConstantIntOp::create(b, bits, 32);
}

Type floats(ImplicitLocOpBuilder &b, int64_t count) {
  return VectorType::get(count, b.getF32Type());
}

/// Narrow operands stay words, but MFMA takes two as one integer.
Value operandOf(ImplicitLocOpBuilder &b, const MatrixInstruction &row, Value words, Type element) {
  unsigned bits = element.getIntOrFloatBitWidth();
  if (bits > 8)
    return LLVM::BitcastOp::create(
        b, VectorType::get(row.unit.depth, row.takesBits ? b.getIntegerType(bits) : element),
        words);
  bool isLong = row.op.starts_with("rocdl.mfma") && row.unit.depth * bits == 64;
  return isLong ? LLVM::BitcastOp::create(b, b.getI64Type(), words) : words;
}

/// As the scaled MFMA numbers them.
int64_t formatOf(Type element) {
  return llvm::TypeSwitch<Type, int64_t>(element)
      .Case([](Float8E4M3FNType) { return 0; })
      .Case([](Float8E5M2Type) { return 1; })
      .Case([](Float6E2M3FNType) { return 2; })
      .Case([](Float6E3M2FNType) { return 3; })
      .Default([](Type) { return 4; });
}

StringRef nameOfFloat8(Type element) {
  return isa<Float8E5M2Type, Float8E5M2FNUZType>(element) ? "bf8" : "fp8";
}

} // namespace

void registerDialect(DialectRegistry &registry) { registerROCDLDialectTranslation(registry); }

Value threadId(ImplicitLocOpBuilder &b) { return ROCDL::ThreadIdXOp::create(b, b.getI32Type()); }

Value blockId(ImplicitLocOpBuilder &b, char axis) {
  if (axis == 'x')
    return ROCDL::BlockIdXOp::create(b, b.getI32Type());
  return ROCDL::BlockIdYOp::create(b, b.getI32Type());
}

// rocdl.barrier would order device memory too, and so wait for the reads that are ahead of it.
void barrier(ImplicitLocOpBuilder &b) {
  auto fence = [&](LLVM::AtomicOrdering ordering) {
    LLVM::FenceOp::create(b, ordering, "workgroup")
        ->setDiscardableAttr(LLVM::LLVMDialect::getMmraAttrName(),
                             b.getAttr<LLVM::MMRATagAttr>("amdgpu-synchronize-as", "local"));
  };
  fence(LLVM::AtomicOrdering::release);
  ROCDL::SBarrierOp::create(b);
  fence(LLVM::AtomicOrdering::acquire);
}

void setPriority(ImplicitLocOpBuilder &b, bool raised) {
  ROCDL::SetPrioOp::create(b, raised ? 1 : 0);
}

// The chip adds each lane's place to the address in LDS by itself.
void startCopy(ImplicitLocOpBuilder &b, Value to, Value from, unsigned displacement, Value inWave,
               unsigned bytes) {
  // A descriptor of plain words, with no stride and no end that matters.
  constexpr int64_t kPlainWords = 0x27000, kNoEnd = 0x7FFFFFFF;
  constexpr unsigned kDescriptorSpace = 8;
  Value stride = arith::ConstantIntOp::create(b, 0, 16),
        end = arith::ConstantIntOp::create(b, kNoEnd, 64);
  Value descriptor = ROCDL::MakeBufferRsrcOp::create(
      b, LLVM::LLVMPointerType::get(b.getContext(), kDescriptorSpace), from, stride, end,
      word(b, kPlainWords));
  Value past = word(b, displacement), none = word(b, 0), size = word(b, bytes);
  Value target = LLVM::GEPOp::create(b, to.getType(), b.getI8Type(), to, past);
  ROCDL::RawPtrBufferLoadLdsOp::create(
      b, TypeRange(), ValueRange{descriptor, target, size, inWave, past, none, none});
}

void waitForReads(ImplicitLocOpBuilder &b) {
  // vmcnt is 0, and the other counters are at their highest.
  constexpr int kNoReadsLeft = 0x0F70;
  ROCDL::SWaitcntOp::create(b, kNoReadsLeft);
}

Value readFirstLane(ImplicitLocOpBuilder &b, Value value) {
  return ROCDL::ReadfirstlaneOp::create(b, value.getType(), value);
}

// Within four lanes, DPP names each one's source. Within 32, a swizzle masks and flips them.
Value shuffleXor(ImplicitLocOpBuilder &b, Value value, int64_t mask) {
  if (mask < 4)
    return ROCDL::DPPUpdateOp::create(b, value.getType(), value, value, 0xE4 ^ mask * 0x55,
                                      /*rowMask=*/0xF, /*bankMask=*/0xF, /*boundCtrl=*/true);
  return ROCDL::DsSwizzleOp::create(b, value.getType(), value, word(b, mask << 10 | 0x1F));
}

Value readLane(ImplicitLocOpBuilder &b, Value value, Value address) {
  return ROCDL::DsBpermuteOp::create(b, value.getType(), address, value);
}

// Whether these mean OCP or FNUZ is the chip's affair, and `Machine::conversions` says which.
Value widenFloat8Pair(ImplicitLocOpBuilder &b, CodeFormat format, Value word, unsigned pair) {
  if (format == CodeFormat::E4M3 || format == CodeFormat::E4M3Fnuz)
    return ROCDL::CvtPkF32Fp8Op::create(b, floats(b, 2), word, pair != 0);
  return ROCDL::CvtPkF32Bf8Op::create(b, floats(b, 2), word, pair != 0);
}

Value widenFloat4Pair(ImplicitLocOpBuilder &b, Value word, unsigned pair, Value scale) {
  return ROCDL::CvtScaleF32PkF32Fp4Op::create(b, floats(b, 2), word, scale, pair);
}

Value widenFloat6(ImplicitLocOpBuilder &b, CodeFormat format, Value words, Value scale) {
  if (format == CodeFormat::E2M3)
    return ROCDL::CvtScaleF32Pk32F32Fp6Op::create(b, floats(b, 32), words, scale);
  return ROCDL::CvtScaleF32Pk32F32Bf6Op::create(b, floats(b, 32), words, scale);
}

Value multiply(ImplicitLocOpBuilder &b, const MatrixInstruction &row, MatrixOperands words,
               ValueRange scales, unsigned scaleByte) {
  Type weights = row.weights(b.getContext()), activations = row.activations(b.getContext());
  std::string name = row.op.str();
  if (row.op.contains('{'))
    name = llvm::formatv(name.c_str(), nameOfFloat8(weights), nameOfFloat8(activations)).str();
  OperationState state(b.getLoc(), name,
                       {operandOf(b, row, words.weights, weights),
                        operandOf(b, row, words.activations, activations), words.sums},
                       words.sums.getType());
  if (row.isScaled) {
    state.addOperands({word(b, formatOf(weights)), word(b, formatOf(activations)),
                       word(b, scaleByte), scales[0], word(b, scaleByte), scales[1]});
  } else if (row.op.starts_with("rocdl.mfma")) {
    // Its three modifiers, which would broadcast between lanes.
    state.operands.append(3, word(b, 0));
  } else if (isa<IntegerType>(weights)) {
    state.addAttribute("signA", b.getBoolAttr(!weights.isUnsignedInteger()));
    state.addAttribute("signB", b.getBoolAttr(!activations.isUnsignedInteger()));
  }
  return b.OpBuilder::create(state)->getResult(0);
}

} // namespace fly::rocdl
