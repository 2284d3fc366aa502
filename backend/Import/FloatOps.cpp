#include "Import/Pointwise.h"

namespace fly {
namespace {

using FloatPredicate = arith::CmpFPredicate;

struct Layout {
  explicit Layout(Value value)
      : bits(elementBits(value.getType())), mantissaBits(bits == 32 ? 23 : 52),
        bias(bits == 32 ? 127 : 1023) {}

  int64_t signMask() const { return bits == 32 ? INT32_MIN : INT64_MIN; }

  unsigned bits;
  int64_t mantissaBits, bias;
};

Value like(Builder &b, Value x, double value) { return b.real(x.getType(), value); }

Value absolute(Builder &b, Value x) { return b.createOrFold<math::AbsFOp>(x); }

/// The larger or smaller of two, and NaN if either is. Of two zeros a CPU keeps the first, and a
/// GPU takes -0 to be the smaller.
Value extreme(Builder &b, Value x, Value y, bool larger, bool onGpu) {
  Value takeY =
      b.bitOr(b.compare(larger ? FloatPredicate::OLT : FloatPredicate::OGT, x, y), b.isNaN(y));
  Value result = b.select(takeY, y, x);
  if (!onGpu)
    return result;
  Value tie = larger ? b.bitAnd(b.asBits(x), b.asBits(y)) : b.bitOr(b.asBits(x), b.asBits(y));
  return b.select(b.compare(FloatPredicate::OEQ, x, y), b.bitcast(tie, x.getType()), result);
}

/// Two to the power of a whole number.
Value exp2(Builder &b, Value x) {
  constexpr double kPastAnyFloat = 4096;
  Value bounded = x;
  for (auto [inside, limit] : {std::pair(FloatPredicate::OLT, kPastAnyFloat),
                               std::pair(FloatPredicate::OGT, -kPastAnyFloat)})
    bounded = b.select(b.compare(inside, bounded, like(b, x, limit)), bounded, like(b, x, limit));
  Value exponent = b.createOrFold<arith::FPToSIOp>(b.getI32Type(), bounded);
  return b.select(b.isNaN(x), x, scaleByPowerOfTwo(b, like(b, x, 1), exponent));
}

/// The exponent that `frexp` gives.
Value exponentOf(Builder &b, Value x) {
  constexpr int64_t kLift = 64;
  Layout layout(x);
  auto field = [&](Value value) {
    return b.resize(b.shiftRight(b.asBits(absolute(b, value)), layout.mantissaBits), 32);
  };
  Value lifted = b.binary<arith::MulFOp>(x, like(b, x, std::exp2(kLift)));
  Value biased = b.select(b.compare(Builder::Predicate::eq, field(x), 0),
                          b.sub(field(lifted), kLift), field(x));
  Value special = b.bitOr(b.compare(FloatPredicate::OEQ, x, like(b, x, 0)),
                          b.compare(Builder::Predicate::eq, field(x), 2 * layout.bias + 1));
  return b.select(special, b.integer(b.getI32Type(), 0), b.sub(biased, layout.bias - 1));
}

Value unary(Builder &b, StringRef op, Value x) {
  if (op == "neg")
    return b.createOrFold<arith::NegFOp>(x);
  if (op == "abs")
    return absolute(b, x);
  if (op == "floor")
    return b.createOrFold<math::FloorOp>(x);
  if (op == "ceil")
    return b.createOrFold<math::CeilOp>(x);
  if (op == "round")
    return b.createOrFold<math::RoundEvenOp>(x);
  if (op == "trunc")
    return b.createOrFold<math::TruncOp>(x);
  if (op == "reciprocal")
    return b.binary<arith::DivFOp>(like(b, x, 1), x);
  if (op == "isnan")
    return b.isNaN(x);
  if (op == "isinf")
    return b.compare(FloatPredicate::OEQ, absolute(b, x), like(b, x, INFINITY));
  if (op == "signbit")
    return b.compare(Builder::Predicate::slt, b.asBits(x), 0);
  if (op == "sign") {
    Value zero = like(b, x, 0);
    Value positive = b.select(b.compare(FloatPredicate::OGT, x, zero), like(b, x, 1), zero);
    return b.select(b.compare(FloatPredicate::OLT, x, zero), like(b, x, -1), positive);
  }
  if (op == "exp2_whole")
    return exp2(b, x);
  if (op == "exponent")
    return exponentOf(b, x);
  return {};
}

Value binary(Builder &b, StringRef op, bool onGpu, Value x, Value y) {
  auto predicate = llvm::StringSwitch<std::optional<FloatPredicate>>(op)
                       .Case("eq", FloatPredicate::OEQ)
                       .Case("ne", FloatPredicate::UNE)
                       .Case("lt", FloatPredicate::OLT)
                       .Case("le", FloatPredicate::OLE)
                       .Case("gt", FloatPredicate::OGT)
                       .Case("ge", FloatPredicate::OGE)
                       .Default(std::nullopt);
  if (predicate)
    return b.compare(*predicate, x, y);
  if (op == "add")
    return b.binary<arith::AddFOp>(x, y);
  if (op == "sub")
    return b.binary<arith::SubFOp>(x, y);
  if (op == "mul")
    return b.binary<arith::MulFOp>(x, y);
  if (op == "div")
    return b.binary<arith::DivFOp>(x, y);
  if (op == "minimum" || op == "clamp_max")
    return extreme(b, x, y, /*larger=*/false, onGpu);
  if (op == "maximum" || op == "clamp_min")
    return extreme(b, x, y, /*larger=*/true, onGpu);
  if (op == "copysign") {
    Value sign = b.bitAnd(b.asBits(y), Layout(y).signMask());
    return b.bitcast(b.bitOr(b.asBits(absolute(b, x)), sign), x.getType());
  }
  return {};
}

} // namespace

Value scaleByPowerOfTwo(Builder &b, Value value, Value exponent) {
  Layout layout(value);
  int64_t highest = layout.bias, lowest = 1 - layout.bias;
  auto scale = [&](Value by) {
    Value bits = b.shiftLeft(b.resize(b.add(by, layout.bias), layout.bits), layout.mantissaBits);
    value = b.binary<arith::MulFOp>(value, b.bitcast(bits, value.getType()));
  };
  // Two early steps bring the exponent into range. They stop short of the subnormals, so that only
  // the last step can round a result that is not zero.
  Type i32 = exponent.getType();
  for (int step = 0; step < 2; ++step) {
    Value down = b.select(b.compare(Builder::Predicate::slt, exponent, lowest),
                          b.integer(i32, lowest + layout.mantissaBits + 1), b.integer(i32, 0));
    Value by = b.select(b.compare(Builder::Predicate::sgt, exponent, highest),
                        b.integer(i32, highest), down);
    scale(by);
    exponent = b.sub(exponent, by);
  }
  scale(b.binary<arith::MaxSIOp>(b.binary<arith::MinSIOp>(exponent, highest), lowest));
  return value;
}

Value importFloatOp(Builder &builder, StringRef op, bool onGpu, ArrayRef<Value> operands) {
  return operands.size() == 1 ? unary(builder, op, operands[0])
                              : binary(builder, op, onGpu, operands[0], operands[1]);
}

} // namespace fly
