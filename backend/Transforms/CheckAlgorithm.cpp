#include "Analysis/Evaluate.h"
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

bool isScalar(Type type) {
  return type.isIndex() || isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(type) ||
         (type.isInteger() && llvm::is_contained({1U, 8U, 16U, 32U, 64U}, elementBits(type)));
}

bool isHalf(Type type) { return type.isF16() || type.isBF16(); }

/// A 16-bit float is only moved, or converted to and from `f32`.
bool respectsHalves(Operation *op) {
  if (llvm::none_of(op->getOperandTypes(), isHalf) && llvm::none_of(op->getResultTypes(), isHalf))
    return true;
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return op->getOperand(0).getType().isF32() || op->getResult(0).getType().isF32();
  return isa<arith::SelectOp, arith::BitcastOp>(op);
}

LogicalResult checkOp(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (!constantBits(constant) || !isScalar(getElementTypeOrSelf(constant.getType())))
      return op->emitOpError("is no scalar or table of a supported type");
    return success();
  }
  if (!llvm::all_of(op->getResultTypes(), isScalar))
    return op->emitOpError("has a result that is no scalar of a supported type");
  if (auto lookup = dyn_cast<LookupOp>(op); lookup && !constantBits(lookup.getTable()))
    return op->emitOpError("needs a constant table before scheduling");
  if (isArithmetic(op))
    return respectsHalves(op) ? success()
                              : op->emitOpError("computes in 16 bits: extend to f32 and round");
  if (isa<KernelOp>(op->getParentOp()) && !isa<MapOp, ContractOp, AttendOp>(op))
    return op->emitOpError("must be inside the fly.map or fly.contract");
  if (!isa<MapOp, ContractOp, AttendOp, ReduceOp, YieldOp, LoadOp, StoreOp, LookupOp, CheckIndexOp,
           CheckDivisorOp>(op))
    return op->emitOpError("cannot be part of a kernel before scheduling");
  return success();
}

} // namespace

SmallVector<Operation *> sectionsOf(KernelOp kernel) {
  return llvm::filter_to_vector(llvm::make_pointer_range(*kernel.getBody()),
                                llvm::IsaPred<MapOp, ContractOp, AttendOp>);
}

LogicalResult checkAlgorithm(KernelOp kernel) {
  SmallVector<Operation *> sections = sectionsOf(kernel);
  if (sections.empty() || llvm::any_of(sections, [](Operation *section) {
        return section->getRegions().back().getOps<StoreOp>().empty();
      }))
    return kernel.emitOpError("needs a fly.map or fly.contract, and a fly.store in each");
  if (llvm::any_of(kernel.getBody()->getArgumentTypes(), llvm::IsaPred<PointerType>))
    return kernel.emitOpError("takes tensors, not pointers, before scheduling");
  return failure(kernel.getBody()
                     ->walk([](Operation *op) { return WalkResult(checkOp(op)); })
                     .wasInterrupted());
}

} // namespace fly
