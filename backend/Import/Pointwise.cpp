#include "Import/Pointwise.h"

#include "Dialect/Graph.h"
#include "Import/Transcendentals.h"

namespace fly {
namespace {

using Rank = PointwiseOperand::Rank;

bool isWideUnsigned(const DType &dtype) {
  return dtype.kind == DType::Kind::Unsigned && dtype.bytes > 1;
}

const DType *promote(const DType *a, const DType *b) {
  if (!a || !b || a == b)
    return a ? a : b;
  bool lacksArithmetic = a->kind > DType::Kind::Float || b->kind > DType::Kind::Float;
  if (lacksArithmetic ||
      (a->isIntegral() && b->isIntegral() && (isWideUnsigned(*a) || isWideUnsigned(*b))))
    throw Refusal(llvm::formatv("PyTorch does not promote {0} with {1}: convert one of them first",
                                a->name, b->name),
                  /*eagerRefuses=*/true);
  if (a->kind > b->kind)
    std::swap(a, b);
  if (a->isHalf() && b->isHalf())
    return &DType::named("float32");
  if (a->kind == b->kind)
    return a->bytes > b->bytes ? a : b;
  // uint8 and int8 meet in int16.
  if (b->isSigned() && !a->isBool() && b->bytes == 1)
    return &DType::named("int16");
  return b;
}

const DType *promoteAcrossRanks(const DType *higher, const DType *lower) {
  if (higher && (!lower || !higher->isIntegral()))
    return higher;
  return !higher || higher->isBool() || !lower->isIntegral() ? promote(higher, lower) : higher;
}

/// `torch.result_type`.
const DType &commonType(const EagerSetting &setting, ArrayRef<PointwiseOperand> operands) {
  std::array<const DType *, 3> byRank = {};
  for (const PointwiseOperand &operand : operands) {
    const DType *dtype = operand.element.dtype;
    if (operand.rank == Rank::Number && dtype->isFloat())
      dtype = setting.defaultFloat;
    const DType *&slot = byRank[static_cast<size_t>(operand.rank)];
    slot = promote(slot, dtype);
  }
  return *promoteAcrossRanks(byRank[0], promoteAcrossRanks(byRank[1], byRank[2]));
}

const DType &arithmeticType(const DType &dtype) {
  return DType::named(dtype.isIntegral() || dtype.bytes >= 4 ? dtype.name : "float32");
}

/// Whether eager takes a scalar straight to float32, without rounding it to 16 bits first.
bool keepsPrecision(const EagerSetting &setting, StringRef op, size_t position,
                    const PointwiseOperand &operand) {
  bool scales = op == "mul" || op == "div";
  if (setting.onGpu)
    return operand.onHost &&
           (op == "add" || op == "sub" || op == "mul" || (scales && position == 1));
  return scales && position == 1 && operand.singleElement;
}

TypedValue importLdexp(Builder &b, const DType &dtype, TypedValue value, TypedValue exponent) {
  constexpr int64_t kPastAnyFloat = 1 << 12;
  Value count = convert(b, exponent, DType::named("int64")).value;
  count = b.binary<arith::MaxSIOp>(b.binary<arith::MinSIOp>(count, kPastAnyFloat), -kPastAnyFloat);
  const DType &wide = arithmeticType(dtype);
  Value scaled = scaleByPowerOfTwo(b, convert(b, value, wide).value, b.resize(count, 32));
  return convert(b, {scaled, &wide}, dtype);
}

} // namespace

Rank PointwiseOperand::rankOf(Value value) {
  if (!graph::isTensor(value))
    return Rank::Number;
  return graph::shapeOf(value).empty() ? Rank::ZeroDim : Rank::Tensor;
}

TypedValue importPointwise(Builder &b, const EagerSetting &setting, Operation *graphOp,
                           ArrayRef<PointwiseOperand> operands) {
  const DType &result = graph::dtypeOf(graphOp->getResult(0));
  auto as = [&](size_t position, const DType &dtype) {
    return convert(b, operands[position].element, dtype);
  };
  if (auto conversion = dyn_cast<graph::ConvertOp>(graphOp))
    return convert(b, operands[0].element, result, conversion.getRevised());
  auto elementwise = cast<graph::ElementwiseOp>(graphOp);
  StringRef op = stringifyFunction(elementwise.getFunction());
  if (op == "ldexp")
    return importLdexp(b, result, operands[0].element, operands[1].element);
  if (op == "where") {
    commonType(setting, operands.drop_front());
    Value condition = as(0, DType::named("bool")).value, onTrue = as(1, result).value;
    return {b.select(condition, onTrue, as(2, result).value), &result};
  }

  const DType &common = commonType(setting, operands);
  bool inspects = result.isBool() || op == "exponent";
  const DType &dtype = inspects ? common : result, &wide = arithmeticType(dtype);
  if (dtype.kind == DType::Kind::Packed || (dtype.kind == DType::Kind::Float8 && !inspects))
    unsupported("{0} has no arithmetic", dtype.name);

  SmallVector<Value> values;
  for (auto [position, operand] : llvm::enumerate(operands)) {
    TypedValue element =
        keepsPrecision(setting, op, position, operand) ? operand.element : as(position, dtype);
    values.push_back(convert(b, element, wide).value);
  }
  if (setting.onGpu && op == "div" && operands[1].onHost) {
    // Eager multiplies by the reciprocal, which it works out in double precision.
    TypedValue divisor = as(1, DType::named("float64"));
    divisor.value = b.binary<arith::DivFOp>(b.real(b.getF64Type(), 1), divisor.value);
    values[1] = convert(b, divisor, wide).value;
    op = "mul";
  }

  Value value;
  if (dtype.isIntegral())
    value = importIntegerOp(b, op, dtype, values);
  else if (!elementwise.isTranscendental())
    value = importFloatOp(b, op, setting.onGpu, values);
  else if (dtype.bytes <= 4)
    value = importTranscendental(b, elementwise.getFunction(),
                                 !dtype.isHalf()                           ? Accuracy::Single
                                 : setting.onGpu && setting.followsProduct ? Accuracy::QuickHalf
                                                                           : Accuracy::Half,
                                 values);
  if (!value)
    unsupported("{0} of {1} is not supported", op, dtype.name);
  return inspects ? TypedValue{value, &result} : convert(b, {value, &wide}, result);
}

} // namespace fly
