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

/// The least and the greatest size of a factor, but for zero.
std::optional<std::pair<double, double>> sizesOf(DecodeEmitter &terms, Value factor) {
  if (auto convert = factor.getDefiningOp<arith::SIToFPOp>()) {
    Interval range = terms.analysis.context.facts.of(convert.getIn()).signedInterval();
    return std::pair(1.0,
                     std::fmax(-static_cast<double>(range.low), static_cast<double>(range.high)));
  }
  std::optional<SmallVector<double>> values = terms.tables().possibleValues(factor);
  if (!values)
    return std::nullopt;
  std::pair<double, double> sizes(INFINITY, 0);
  for (double value : *values)
    if (value != 0 && std::isfinite(value))
      sizes = {std::min(sizes.first, std::abs(value)), std::max(sizes.second, std::abs(value))};
  return sizes;
}

/// From this scale on, the rounding changes no subnormal. None if that is not known, or if ordinary
/// weights have smaller scales.
std::optional<double> safeScale(DecodeEmitter &terms, Value unscaled, Value scale, Value rounded) {
  constexpr double kOrdinaryWeight = 0x1p-9;
  // No table spans a range like bfloat16's, even if it is only known at run time.
  constexpr double kSmallestEntry = 0x1p-40;
  double normal = APFloat::getSmallestNormalized(semanticsOf(rounded)).convertToDouble();
  std::optional<std::pair<double, double>> sizes = sizesOf(terms, unscaled);
  if (!sizes)
    return rounded.getType().isBF16() ? std::optional(normal / kSmallestEntry) : std::nullopt;

  double limit = normal / sizes->first;
  std::optional<SmallVector<double>> scales = terms.tables().possibleValues(scale);
  auto isPowerOfTwo = [](double each) {
    return each == 0 || !std::isfinite(each) || std::abs(each) == std::exp2(stepOf(each));
  };
  if (scales && llvm::all_of(*scales, isPowerOfTwo))
    limit = std::min(limit, std::exp2(finestStep(rounded) - knownStep(terms, unscaled)));
  return limit * sizes->second <= kOrdinaryWeight ? std::optional(limit) : std::nullopt;
}

} // namespace

int knownStep(DecodeEmitter &terms, Value value, int depth) {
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

Value nanIfBelow(Builder &b, Value real, double limit) {
  // Less one, the bits of zero are the largest number.
  auto ordered = [&](Value each) { return b.sub(b.shiftLeft(b.asBits(each), 1), 1); };
  Value isSmall =
      b.compare(Builder::Predicate::ult, ordered(real), ordered(b.real(real.getType(), limit)));
  return b.select(isSmall, b.real(real.getType(), NAN), real);
}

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
  std::optional<double> limit =
      terms.analysis.of(scale).uniform ? safeScale(terms, unscaled, scale, rounding) : std::nullopt;
  if (!limit)
    return {};

  Builder b(rounding);
  Value guarded = nanIfBelow(b, scale, *limit);
  // As arithmetic, a CPU does it for all runs of a tile in one vector.
  if (!terms.kernel.machine.isGpu())
    guarded = b.binary<arith::AddFOp>(guarded, b.real(scale.getType(), 0));
  return b.binary<arith::MulFOp>(unscaled, guarded);
}

} // namespace fly
