#include "Import/Exactness.h"

namespace fly::graph {
namespace {

/// PyTorch has all its arithmetic for it.
bool isCommon(const DType &dtype) {
  return dtype.kind <= DType::Kind::Float &&
         (dtype.kind != DType::Kind::Unsigned || dtype.bytes == 1);
}

std::optional<int64_t> integerOf(Value value) {
  auto number = value.getDefiningOp<NumberOp>();
  auto integer = number ? dyn_cast<IntegerAttr>(number.getValue()) : nullptr;
  return integer ? std::optional(integer.getValue().getSExtValue()) : std::nullopt;
}

/// Eager wraps a Python integer to the dtype of the tensor beside it, and Inductor does not.
bool wrapsScalar(ElementwiseOp op) {
  const DType *widest = nullptr;
  for (Value input : op.getInputs())
    if (const DType &dtype = dtypeOf(input); isTensor(input) && !dtype.isBool())
      widest = widest && widest->bytes >= dtype.bytes ? widest : &dtype;
  if (!widest || !widest->isIntegral() || widest->bytes == 8 || dtypeOf(op).isFloat())
    return false;
  return llvm::any_of(op.getInputs(), [&](Value input) {
    if (!dtypeOf(input).isIntegral() || dtypeOf(input).bytes <= widest->bytes)
      return false;
    // A size is taken to fit 32 bits.
    std::optional<int64_t> number = integerOf(input);
    if (!number)
      return isTensor(input) || widest->bytes < 4;
    return widest->isSigned() ? !llvm::isIntN(widest->bits(), *number)
                              : !llvm::isUIntN(widest->bits(), *number);
  });
}

bool isOrdinary(ElementwiseOp op) {
  const DType &dtype = dtypeOf(op);
  if (wrapsScalar(op))
    return false;
  switch (op.getFunction()) {
  case Function::exp2_whole_:
  case Function::exponent_:
  case Function::ldexp_:
    return false;
  case Function::shift_left_:
  case Function::shift_right_: {
    std::optional<int64_t> count = integerOf(op.getInputs()[1]);
    return count >= 0 && count < dtype.bits();
  }
  case Function::div_floor_:
  case Function::div_trunc_:
  case Function::remainder_:
  case Function::fmod_:
    return integerOf(op.getInputs()[1]) > 0;
  // C++ would widen a narrower integer first.
  case Function::neg_:
  case Function::abs_:
  case Function::sign_:
    return dtype.isFloat() || dtype.bytes >= 4;
  case Function::add_:
  case Function::sub_:
  case Function::mul_:
    return !dtype.isBool();
  default:
    return true;
  }
}

} // namespace

bool isApproximate(Operation *op) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getReduction() == Reduction::sum_ && dtypeOf(reduce).isFloat();
  auto elementwise = dyn_cast<ElementwiseOp>(op);
  return elementwise && elementwise.isTranscendental();
}

bool isOrdinary(Operation *op) {
  auto isUncommon = [](Value value) { return !isCommon(dtypeOf(value)); };
  if (llvm::any_of(op->getOperands(), isUncommon) || llvm::any_of(op->getResults(), isUncommon))
    return false;
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([](ElementwiseOp each) { return isOrdinary(each); })
      .Case([](BitcastOp) { return false; })
      // Over several dimensions, Inductor may count positions in the order of memory.
      .Case([](ReduceOp reduce) {
        return !reduce.findsPosition() ||
               (reduce.getDims().size() == 1 && !dtypeOf(reduce.getSource()).isBool());
      })
      .Default(true);
}

} // namespace fly::graph
