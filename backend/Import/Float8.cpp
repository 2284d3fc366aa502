#include "Import/Float8.h"

namespace fly {
namespace {

using Predicate = Builder::Predicate;

constexpr int64_t kMantissaBits32 = 23;
constexpr int64_t kBias32 = 127;
constexpr int64_t kInfinity32 = 0x7F800000;
constexpr int64_t kNaN32 = 0x7FC00000;

struct Encoding {
  explicit Encoding(const llvm::fltSemantics &semantics)
      : mantissaBits(APFloat::semanticsPrecision(semantics) - 1),
        bias(1 - APFloat::semanticsMinExponent(semantics)),
        largest(APFloat::getLargest(semantics).bitcastToAPInt().getSExtValue()),
        hasInfinity(APFloat::semanticsHasInf(semantics)), negativeZeroIsNaN(largest == 0x7F) {}

  int64_t mantissaBits, bias, largest;
  bool hasInfinity, negativeZeroIsNaN;
};

Value decodeExponent(Builder &b, Value code) {
  Type i32 = code.getType();
  Value smallest = b.integer(i32, 1 << (kMantissaBits32 - 1));
  Value bits =
      b.select(b.compare(Predicate::eq, code, 0), smallest, b.shiftLeft(code, kMantissaBits32));
  return b.select(b.compare(Predicate::eq, code, 0xFF), b.integer(i32, kNaN32), bits);
}

Value encodeExponent(Builder &b, Value magnitude, bool revised) {
  constexpr int64_t kHalf = 1 << (kMantissaBits32 - 1);
  Value code =
      b.binary<arith::MinUIOp>(b.shiftRight(b.add(magnitude, kHalf), kMantissaBits32), 0xFF);
  Value smallest = b.compare(Predicate::ult, magnitude, revised ? kHalf + kHalf / 2 : kHalf + 1);
  return b.select(smallest, b.integer(code.getType(), 0), code);
}

} // namespace

Value decodeFloat8(Builder &b, Value bits, const DType &dtype) {
  Encoding encoding(dtype.semantics());
  Type f32 = b.getF32Type();
  Value code = b.resize(bits, 32);
  if (encoding.mantissaBits == 0)
    return b.bitcast(decodeExponent(b, code), f32);

  Value magnitude = b.bitAnd(code, 0x7F);
  Value moved = b.shiftLeft(magnitude, kMantissaBits32 - encoding.mantissaBits);
  Value step = b.real(f32, std::exp2(1 - encoding.bias - encoding.mantissaBits));
  Value subnormal = b.binary<arith::MulFOp>(b.createOrFold<arith::SIToFPOp>(f32, magnitude), step);
  Value result =
      b.select(b.compare(Predicate::ult, magnitude, 1 << encoding.mantissaBits),
               b.asBits(subnormal), b.add(moved, (kBias32 - encoding.bias) << kMantissaBits32));
  Value special = encoding.negativeZeroIsNaN
                      ? b.compare(Predicate::eq, code, 0x80)
                      : b.compare(Predicate::ugt, magnitude, encoding.largest);
  result = b.select(special, b.bitOr(moved, encoding.hasInfinity ? kInfinity32 : kNaN32), result);
  return b.bitcast(b.bitOr(result, b.shiftLeft(b.bitAnd(code, 0x80), 24)), f32);
}

Value encodeFloat8(Builder &b, Value real, const DType &dtype, bool revised) {
  Encoding encoding(dtype.semantics());
  Type i32 = b.getI32Type();
  Value magnitude = b.bitAnd(b.asBits(real), 0x7FFFFFFF);
  if (encoding.mantissaBits == 0)
    return b.resize(encodeExponent(b, magnitude, revised), 8);

  int64_t dropped = kMantissaBits32 - encoding.mantissaBits, rebias = kBias32 - encoding.bias;
  Value odd = b.bitAnd(b.shiftRight(magnitude, dropped), 1);
  Value normal = b.shiftRight(
      b.add(b.add(magnitude, odd), (1 << (dropped - 1)) - 1 - (rebias << kMantissaBits32)),
      dropped);
  // Adding a float whose last bit is worth one subnormal step does the rounding.
  Value magic = b.integer(i32, (rebias + dropped + 1) << kMantissaBits32);
  Value sum = b.binary<arith::AddFOp>(b.bitcast(magnitude, b.getF32Type()),
                                      b.bitcast(magic, b.getF32Type()));
  Value code = b.select(b.compare(Predicate::ult, magnitude, (rebias + 1) << kMantissaBits32),
                        b.sub(b.asBits(sum), magic), normal);

  // In every encoding the code after the largest is infinity or NaN.
  code = b.binary<arith::MinUIOp>(code, encoding.largest + (revised ? 0 : 1));
  code = b.select(b.compare(Predicate::ugt, magnitude, kInfinity32),
                  b.integer(i32, encoding.negativeZeroIsNaN ? 0x80 : 0x7F), code);
  Value withSign = b.bitOr(code, b.bitAnd(b.shiftRight(b.asBits(real), 24), 0x80));
  if (encoding.negativeZeroIsNaN)
    withSign = b.select(b.compare(Predicate::eq, code, 0), code, withSign);
  return b.resize(withSign, 8);
}

} // namespace fly
