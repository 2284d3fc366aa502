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

Value multiply(ImplicitLocOpBuilder &b, const MatrixInstruction &row, Value weights,
               Value activations, Value sums) {
  auto asElements = [&](Value words, TypeGetter storage) -> Value {
    Type element = storage(b.getContext());
    if (row.takesBits)
      element = b.getIntegerType(element.getIntOrFloatBitWidth());
    return LLVM::BitcastOp::create(b, VectorType::get(row.unit.depth, element), words);
  };
  SmallVector<Value> operands = {asElements(weights, row.weights),
                                 asElements(activations, row.activations), sums};
  // MFMA's three modifiers, which would broadcast between lanes.
  if (row.op.starts_with("rocdl.mfma"))
    operands.append(3, word(b, 0));
  return b.OpBuilder::create(b.getLoc(), b.getStringAttr(row.op), operands, sums.getType())
      ->getResult(0);
}

} // namespace fly::rocdl
