#include "Import/Float8.h"
#include "Import/TypedValue.h"

namespace fly {
namespace {

/// Saturates at the limits of a signed integer of `bits`, and takes NaN to 0.
Value floatToSigned(Builder &b, Value real, unsigned bits) {
  Type type = b.getIntegerType(bits);
  double limit = std::ldexp(1.0, static_cast<int>(bits) - 1);
  Value tooHigh = b.compare(arith::CmpFPredicate::OGE, real, b.real(real.getType(), limit));
  Value tooLow = b.compare(arith::CmpFPredicate::OLT, real, b.real(real.getType(), -limit));
  Value outside = b.bitOr(b.bitOr(tooHigh, tooLow), b.isNaN(real));
  Value inside =
      b.createOrFold<arith::FPToSIOp>(type, b.select(outside, b.real(real.getType(), 0), real));
  Value lowest = b.constant(type, APInt::getSignedMinValue(bits));
  return b.select(tooHigh, b.constant(type, APInt::getSignedMaxValue(bits)),
                  b.select(tooLow, lowest, inside));
}

Value floatToInteger(Builder &b, Value real, const DType &dtype) {
  bool fitsInt32 = dtype.bytes < 4 || (dtype.bytes == 4 && dtype.isSigned());
  Value result = floatToSigned(b, real, fitsInt32 ? 32 : 64);
  if (dtype.bytes < 8 || dtype.isSigned())
    return b.resize(result, dtype.bits());
  Value half = b.real(real.getType(), 0x1p63);
  Value upper = b.bitXor(floatToSigned(b, b.binary<arith::SubFOp>(real, half), 64), INT64_MIN);
  return b.select(b.compare(arith::CmpFPredicate::OGE, real, half), upper, result);
}

Value toBool(Builder &b, TypedValue source) {
  if (source.dtype->isIntegral())
    return b.compare(Builder::Predicate::ne, source.value, 0);
  return b.compare(arith::CmpFPredicate::UNE, source.value, b.real(source.value.getType(), 0));
}

} // namespace

TypedValue convert(Builder &b, TypedValue source, const DType &dtype, bool revisedFloat8) {
  const DType &from = *source.dtype, &float32 = DType::named("float32");
  Type type = valueType(dtype, b.getContext());
  if (!source.value)
    return {b.constant(type, APInt(dtype.bits(), 0)), &dtype};
  if (from == dtype)
    return source;
  if (from.kind == DType::Kind::Packed || dtype.kind == DType::Kind::Packed)
    unsupported("{0} has no conversion to {1}", from.name, dtype.name);

  // As in eager, the narrow floats convert to and from float32 alone.
  if (from.kind == DType::Kind::Float8)
    return convert(b, {decodeFloat8(b, source.value, from), &float32}, dtype, revisedFloat8);
  if (from.isHalf())
    return convert(b, {arith::ExtFOp::create(b, b.getF32Type(), source.value), &float32}, dtype,
                   revisedFloat8);
  if (dtype.kind == DType::Kind::Float8)
    return {encodeFloat8(b, convert(b, source, float32).value, dtype, revisedFloat8), &dtype};
  if (dtype.isHalf())
    return {arith::TruncFOp::create(b, type, convert(b, source, float32).value), &dtype};

  if (dtype.isBool())
    return {toBool(b, source), &dtype};
  if (from.isIntegral() && dtype.isIntegral())
    return {b.resize(source.value, dtype.bits(), from.isSigned()), &dtype};
  if (dtype.isIntegral())
    return {floatToInteger(b, source.value, dtype), &dtype};
  if (from.isSigned())
    return {b.createOrFold<arith::SIToFPOp>(type, source.value), &dtype};
  if (from.isIntegral())
    return {b.createOrFold<arith::UIToFPOp>(type, source.value), &dtype};
  if (from.bytes < dtype.bytes)
    return {arith::ExtFOp::create(b, type, source.value), &dtype};
  return {arith::TruncFOp::create(b, type, source.value), &dtype};
}

Value toStoredBits(Builder &b, TypedValue source) {
  return b.resize(b.asBits(convert(b, source, *source.dtype).value), source.dtype->bytes * 8);
}

TypedValue fromStoredBits(Builder &b, Value bits, const DType &dtype) {
  if (dtype.isBool())
    return {b.compare(Builder::Predicate::ne, bits, 0), &dtype};
  return {b.bitcast(bits, valueType(dtype, b.getContext())), &dtype};
}

} // namespace fly
