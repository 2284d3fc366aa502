#include "Decode/Subnormals.h"

namespace fly {
namespace {

const llvm::fltSemantics &semanticsOf(Value value) {
  return cast<FloatType>(value.getType()).getFloatSemantics();
}

/// The exponent of a type's smallest subnormal.
int finestStep(Value value) { return ilogb(APFloat::getSmallest(semanticsOf(value))); }

/// The largest n for which the number is a multiple of 2^n.
int stepOf(double number) {
  constexpr int kMantissaBits = 53, kCoarsest = 128;
  if (number == 0 || !std::isfinite(number))
    return kCoarsest;
  int exponent = 0;
  auto mantissa =
      static_cast<uint64_t>(std::ldexp(std::frexp(std::abs(number), &exponent), kMantissaBits));
  return exponent - kMantissaBits + llvm::countr_zero(mantissa);
}

/// An n for which the float is always a multiple of 2^n.
int knownStep(DecodeEmitter &terms, Value value, int depth = 0) {
  constexpr int kDeepest = 8;
  if (std::optional<SmallVector<double>> values = terms.tables().possibleValues(value))
    return *llvm::min_element(llvm::map_to_vector(*values, stepOf));
  Operation *op = value.getDefiningOp();
  if (!op || depth == kDeepest)
    return finestStep(value);
  auto operand = [&](unsigned at) { return knownStep(terms, op->getOperand(at), depth + 1); };
  int step =
      llvm::TypeSwitch<Operation *, int>(op)
          .Case<arith::SIToFPOp, arith::UIToFPOp>([](auto) { return 0; })
          .Case<arith::ExtFOp, arith::TruncFOp, arith::NegFOp>([&](auto) { return operand(0); })
          .Case([&](arith::MulFOp) { return operand(0) + operand(1); })
          .Case<arith::AddFOp, arith::SubFOp>(
              [&](auto) { return std::min(operand(0), operand(1)); })
          .Case([&](arith::SelectOp) { return std::min(operand(1), operand(2)); })
          .Default(finestStep(value));
  return std::max(step, finestStep(value));
}

/// The smallest size of a factor, but for zero.
std::optional<double> smallestOf(DecodeEmitter &terms, Value factor, Type rounded) {
  // No table that is used spans a range like bfloat16's, even if it is only known at run time.
  constexpr double kSmallestEntry = 0x1p-40;
  if (std::optional<SmallVector<double>> values = terms.tables().possibleValues(factor)) {
    double smallest = INFINITY;
    for (double value : *values)
      if (value != 0)
        smallest = std::fmin(smallest, std::abs(value));
    return smallest;
  }
  if (knownStep(terms, factor) >= 0)
    return 1;
  return rounded.isBF16() ? std::optional(kSmallestEntry) : std::nullopt;
}

} // namespace

bool roundsSubnormals(DecodeEmitter &terms, arith::TruncFOp rounding) {
  return knownStep(terms, rounding.getIn()) < finestStep(rounding);
}

Value nanIfSubnormal(DecodeEmitter &terms, arith::TruncFOp rounding) {
  auto multiply = rounding.getIn().getDefiningOp<arith::MulFOp>();
  if (!multiply)
    return {};
  Value unscaled = multiply.getLhs(), scale = multiply.getRhs();
  if (!terms.analysis.of(scale).uniform)
    std::swap(unscaled, scale);
  std::optional<double> smallest = smallestOf(terms, unscaled, rounding.getType());
  if (!terms.analysis.of(scale).uniform || !smallest)
    return {};

  // Less one, the bits of zero are the largest number.
  Builder b(rounding);
  double limit =
      APFloat::getSmallestNormalized(semanticsOf(rounding)).convertToDouble() / *smallest;
  auto ordered = [&](Value real) { return b.sub(b.shiftLeft(b.asBits(real), 1), 1); };
  Value isSmall =
      b.compare(Builder::Predicate::ult, ordered(scale), ordered(b.real(scale.getType(), limit)));
  return b.binary<arith::MulFOp>(unscaled, b.select(isSmall, b.real(scale.getType(), NAN), scale));
}

} // namespace fly
