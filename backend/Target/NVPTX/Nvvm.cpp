#include "Target/NVPTX/Nvvm.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"

namespace fly::nvvm {
namespace {

Value shuffle(ImplicitLocOpBuilder &b, NVVM::ShflKind kind, Value value, int64_t lane) {
  auto word = [&](int64_t bits) { return arith::ConstantIntOp::create(b, bits, 32); };
  Value everyLane = word(-1), source = word(lane), lastLane = word(31);
  return NVVM::ShflOp::create(b, value.getType(), everyLane, value, source, lastLane, kind,
                              UnitAttr());
}

} // namespace

void registerDialect(DialectRegistry &registry) { registerNVVMDialectTranslation(registry); }

Value threadId(ImplicitLocOpBuilder &b) { return NVVM::ThreadIdXOp::create(b, b.getI32Type()); }

Value blockId(ImplicitLocOpBuilder &b, char axis) {
  if (axis == 'x')
    return NVVM::BlockIdXOp::create(b, b.getI32Type());
  return NVVM::BlockIdYOp::create(b, b.getI32Type());
}

void barrier(ImplicitLocOpBuilder &b, std::optional<uint32_t> threads) {
  if (!threads) {
    NVVM::Barrier0Op::create(b);
    return;
  }
  Value name = arith::ConstantIntOp::create(b, 1, 32);
  NVVM::BarrierOp::create(b, TypeRange(), name, arith::ConstantIntOp::create(b, *threads, 32),
                          NVVM::BarrierReductionAttr(), Value());
}

void setRegisters(ImplicitLocOpBuilder &b, int64_t count, bool isFewer) {
  NVVM::SetMaxRegisterOp::create(b, count,
                                 isFewer ? NVVM::SetMaxRegisterAction::decrease
                                         : NVVM::SetMaxRegisterAction::increase);
}

void waitForEarlierGrids(ImplicitLocOpBuilder &b) {
  NVVM::GriddepcontrolOp::create(b, NVVM::GridDepActionKind::wait);
}

void launchDependents(ImplicitLocOpBuilder &b) {
  NVVM::GriddepcontrolOp::create(b, NVVM::GridDepActionKind::launch_dependents);
}

void initBarrier(ImplicitLocOpBuilder &b, Value barrier, Value arrivals) {
  NVVM::MBarrierInitOp::create(b, barrier, arrivals, /*predicate=*/Value());
}

void arriveAtBarrier(ImplicitLocOpBuilder &b, Value barrier) {
  NVVM::MBarrierArriveOp::create(b, b.getI64Type(), barrier, /*count=*/Value());
}

void copyInBulk(ImplicitLocOpBuilder &b, Value to, Value from, Value barrier, Value bytes) {
  NVVM::MBarrierArriveExpectTxOp::create(b, b.getI64Type(), barrier, bytes, NVVM::MemScopeKind::CTA,
                                         /*relaxed=*/false, /*predicate=*/Value());
  // Before PTX 8.6 the target must be an address in the cluster.
  auto inCluster = LLVM::LLVMPointerType::get(
      b.getContext(), static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
  Value target = LLVM::IntToPtrOp::create(
      b, inCluster, LLVM::PtrToIntOp::create(b, b.getI32Type(), to).getResult());
  NVVM::CpAsyncBulkGlobalToSharedClusterOp::create(b, target, from, barrier, bytes,
                                                   /*multicastMask=*/Value(),
                                                   /*l2CacheHint=*/Value());
}

void startCopy(ImplicitLocOpBuilder &b, Value to, Value from, unsigned bytes) {
  NVVM::CpAsyncOp::create(b, to, from, bytes, NVVM::LoadCacheModifierKind::CG, /*cpSize=*/Value());
}

void waitForCopies(ImplicitLocOpBuilder &b) {
  NVVM::CpAsyncCommitGroupOp::create(b);
  NVVM::CpAsyncWaitGroupOp::create(b, 0);
}

Value shuffleXor(ImplicitLocOpBuilder &b, Value value, int64_t mask) {
  return shuffle(b, NVVM::ShflKind::bfly, value, mask);
}

Value readFirstLane(ImplicitLocOpBuilder &b, Value value) {
  return shuffle(b, NVVM::ShflKind::idx, value, 0);
}

Value permuteBytes(ImplicitLocOpBuilder &b, Value low, Value high, Value selector) {
  return NVVM::PermuteOp::create(b, b.getI32Type(), low, high, selector,
                                 NVVM::PermuteMode::DEFAULT);
}

Value widenFloat8Pair(ImplicitLocOpBuilder &b, Value codes, Type float8) {
  Value bytes = LLVM::BitcastOp::create(b, VectorType::get(2, b.getI8Type()), codes);
  return NVVM::ConvertF8x2ToF16x2Op::create(b, VectorType::get(2, b.getF16Type()), bytes,
                                            /*relu=*/false, float8);
}

Value roundPair(ImplicitLocOpBuilder &b, Value first, Value second, Type half) {
  auto round = [&]<typename Op>() -> Value {
    return Op::create(b, VectorType::get(2, half), second, first, /*random_bits=*/Value(),
                      NVVM::FPRoundingMode::RN);
  };
  return half.isBF16() ? round.operator()<NVVM::ConvertF32x2ToBF16x2Op>()
                       : round.operator()<NVVM::ConvertF32x2ToF16x2Op>();
}

Value dotOfBytes(ImplicitLocOpBuilder &b, Value left, bool isLeftSigned, Value right,
                 bool isRightSigned, Value sum) {
  auto signOf = [](bool isSigned) {
    return isSigned ? NVVM::DotAccumulateType::SIGNED : NVVM::DotAccumulateType::UNSIGNED;
  };
  return NVVM::DotAccumulate4WayOp::create(b, sum.getType(), left, signOf(isLeftSigned), right,
                                           signOf(isRightSigned), sum);
}

std::string nameOf(Type type) {
  if (isa<Float8E4M3FNType, Float8E5M2Type>(type))
    return isa<Float8E5M2Type>(type) ? "e5m2" : "e4m3";
  const char *kind = type.isUnsignedInteger() ? "u"
                     : type.isInteger()       ? "s"
                     : type.isBF16()          ? "bf"
                                              : "f";
  return kind + std::to_string(type.getIntOrFloatBitWidth());
}

Value mma(ImplicitLocOpBuilder &b, const MatrixInstruction &row, Type result, ValueRange weights,
          ValueRange activations, ValueRange sums) {
  auto typeOf = [&](TypeGetter type) {
    return NVVM::symbolizeMMATypes(nameOf(type(b.getContext()))).value();
  };
  std::array<int64_t, 3> shape = {row.unit.rows(), row.unit.columns, row.unit.terms()};
  Type sum = row.sums(b.getContext());
  // The op does not take 8-bit floats yet.
  if (sum.isF32() && row.weights(b.getContext()).getIntOrFloatBitWidth() == 8) {
    std::string name = llvm::formatv("llvm.nvvm.mma.m{0}n{1}k{2}.row.col.f32.{3}.{4}.f32", shape[0],
                                     shape[1], shape[2], nameOf(row.weights(b.getContext())),
                                     nameOf(row.activations(b.getContext())));
    auto operands = llvm::to_vector(llvm::concat<Value>(weights, activations, sums));
    return LLVM::CallIntrinsicOp::create(b, result, b.getStringAttr(name), operands).getResult(0);
  }
  return NVVM::MmaOp::create(b, result, weights, activations, sums, shape, /*b1Op=*/std::nullopt,
                             sum.isInteger() ? std::optional(NVVM::MMAIntOverflow::wrapped)
                                             : std::nullopt,
                             std::array{typeOf(row.weights), typeOf(row.activations)},
                             std::array{NVVM::MMALayout::row, NVVM::MMALayout::col});
}

void wgmmaFence(ImplicitLocOpBuilder &b) { NVVM::WgmmaFenceAlignedOp::create(b); }

void wgmmaCommit(ImplicitLocOpBuilder &b) { NVVM::WgmmaGroupSyncAlignedOp::create(b); }

void wgmmaWaitForAll(ImplicitLocOpBuilder &b) { NVVM::WgmmaWaitGroupSyncOp::create(b, 0); }

void fenceSharedWrites(ImplicitLocOpBuilder &b) {
  NVVM::FenceProxyOp::create(
      b, NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(b.getContext(), NVVM::SharedSpace::shared_cta));
}

} // namespace fly::nvvm
