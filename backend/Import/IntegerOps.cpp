// Every choice between a signed and an unsigned opcode for arithmetic is made here.
#include "Import/Pointwise.h"

namespace fly {
namespace {

using Predicate = Builder::Predicate;

class IntegerOps {
public:
  IntegerOps(Builder &builder, const DType &dtype)
      : b(builder), isSigned(dtype.isSigned()), width(dtype.bits()) {}

  Value unary(StringRef op, Value x) {
    if (op == "not")
      return b.bitXor(x, -1);
    if (op == "neg")
      return negate(x);
    if (op == "abs")
      return b.select(isNegative(x), negate(x), x);
    if (op == "sign")
      return b.select(isNegative(x), like(x, -1), b.resize(b.compare(Predicate::ne, x, 0), width));
    if (op == "signbit")
      return isNegative(x);
    if (op == "isnan" || op == "isinf")
      return b.integer(b.getI1Type(), 0);
    if (op == "floor" || op == "ceil" || op == "round" || op == "trunc")
      return x;
    if (op == "exp2_whole")
      return shiftLeft(like(x, 1), x);
    return {};
  }

  Value binary(StringRef op, Value x, Value y) {
    if (std::optional<Predicate> predicate = comparison(op))
      return b.compare(*predicate, x, y);
    if (op == "add")
      return width == 1 ? b.bitOr(x, y) : b.add(x, y);
    if (op == "sub")
      return b.sub(x, y);
    if (op == "mul")
      return b.mul(x, y);
    if (op == "and")
      return b.bitAnd(x, y);
    if (op == "or")
      return b.bitOr(x, y);
    if (op == "xor")
      return b.bitXor(x, y);
    if (op == "shift_left")
      return shiftLeft(x, y);
    if (op == "shift_right")
      return shiftRight(x, y);
    if (op == "minimum" || op == "clamp_max")
      return bySign<arith::MinSIOp, arith::MinUIOp>(x, y);
    if (op == "maximum" || op == "clamp_min")
      return bySign<arith::MaxSIOp, arith::MaxUIOp>(x, y);
    if (op == "div_floor" || op == "div_trunc" || op == "remainder" || op == "fmod")
      return divide(x, y, op.starts_with("div"), op == "div_floor" || op == "remainder");
    return {};
  }

private:
  template <typename Signed, typename Unsigned>
  Value bySign(Value x, Value y) {
    return isSigned ? b.binary<Signed>(x, y) : b.binary<Unsigned>(x, y);
  }

  std::optional<Predicate> comparison(StringRef op) const {
    return llvm::StringSwitch<std::optional<Predicate>>(op)
        .Case("eq", Predicate::eq)
        .Case("ne", Predicate::ne)
        .Case("lt", isSigned ? Predicate::slt : Predicate::ult)
        .Case("le", isSigned ? Predicate::sle : Predicate::ule)
        .Case("gt", isSigned ? Predicate::sgt : Predicate::ugt)
        .Case("ge", isSigned ? Predicate::sge : Predicate::uge)
        .Default(std::nullopt);
  }

  Value like(Value x, int64_t value) { return b.integer(x.getType(), value); }
  Value negate(Value x) { return b.sub(like(x, 0), x); }
  Value isNegative(Value x) {
    return isSigned ? b.compare(Predicate::slt, x, 0) : b.integer(b.getI1Type(), 0);
  }

  // A negative count is a huge unsigned one, so one test covers both ways of being out of range.
  Value limitCount(Value count) { return b.binary<arith::MinUIOp>(count, width - 1); }
  Value zeroIfShiftedOut(Value shifted, Value count) {
    return b.select(b.compare(Predicate::ule, count, width - 1), shifted, like(shifted, 0));
  }
  Value shiftLeft(Value x, Value count) {
    return zeroIfShiftedOut(b.shiftLeft(x, limitCount(count)), count);
  }
  Value shiftRight(Value x, Value count) {
    Value shifted = bySign<arith::ShRSIOp, arith::ShRUIOp>(x, limitCount(count));
    return isSigned ? shifted : zeroIfShiftedOut(shifted, count);
  }

  Value divide(Value x, Value y, bool wantsQuotient, bool floors) {
    Value divisor = CheckDivisorOp::create(b, y);
    if (!isSigned)
      return wantsQuotient ? b.binary<arith::DivUIOp>(x, divisor)
                           : b.binary<arith::RemUIOp>(x, divisor);
    // MIN / -1 would trap, so dividing by -1 is a wrapping negation.
    Value byMinusOne = b.compare(Predicate::eq, divisor, -1);
    Value safe = b.select(byMinusOne, like(x, 1), divisor);
    Value quotient = b.select(byMinusOne, negate(x), b.binary<arith::DivSIOp>(x, safe));
    Value remainder = b.binary<arith::RemSIOp>(x, safe);
    if (!floors)
      return wantsQuotient ? quotient : remainder;
    Value roundedUp =
        b.bitAnd(b.compare(Predicate::ne, remainder, 0), b.bitXor(isNegative(x), isNegative(safe)));
    return wantsQuotient ? b.select(roundedUp, b.sub(quotient, 1), quotient)
                         : b.select(roundedUp, b.add(remainder, safe), remainder);
  }

  Builder &b;
  bool isSigned;
  unsigned width;
};

} // namespace

Value importIntegerOp(Builder &builder, StringRef op, const DType &dtype,
                      ArrayRef<Value> operands) {
  IntegerOps ops(builder, dtype);
  return operands.size() == 1 ? ops.unary(op, operands[0])
                              : ops.binary(op, operands[0], operands[1]);
}

} // namespace fly
