#include "Import/Transcendentals.h"

#include <numbers>

namespace fly {
namespace {

using graph::Function;
using FloatPredicate = arith::CmpFPredicate;
namespace numbers = std::numbers;

/// An `f32` or an `f64` with operators, so that formulas read as formulas.
struct Real {
  Builder *b;
  Value value;

  bool isDouble() const { return value.getType().isF64(); }
  int64_t mantissaBits() const { return isDouble() ? 52 : 23; }
  int64_t bias() const { return isDouble() ? 1023 : 127; }

  Real like(Real other) const { return other; }
  Real like(double number) const { return {b, b->real(value.getType(), number)}; }
  Value bits() const { return b->asBits(value); }
  Real withBits(Value bits) const { return {b, b->bitcast(bits, value.getType())}; }

  template <typename Op>
  Real apply() const {
    return {b, b->createOrFold<Op>(value)};
  }
  template <typename Op>
  Real apply(auto right) const {
    return {b, b->binary<Op>(value, like(right).value)};
  }
  Real operator-() const { return apply<arith::NegFOp>(); }
  Real operator+(auto right) const { return apply<arith::AddFOp>(right); }
  Real operator-(auto right) const { return apply<arith::SubFOp>(right); }
  Real operator*(auto right) const { return apply<arith::MulFOp>(right); }
  Real operator/(auto right) const { return apply<arith::DivFOp>(right); }

  Value is(FloatPredicate predicate, auto right) const {
    return b->compare(predicate, value, like(right).value);
  }
  Value operator<(auto right) const { return is(FloatPredicate::OLT, right); }
  Value operator>(auto right) const { return is(FloatPredicate::OGT, right); }
  Value equals(auto right) const { return is(FloatPredicate::OEQ, right); }

  /// This, or `other` where the condition holds.
  Real unless(Value condition, auto other) const {
    return {b, b->select(condition, like(other).value, value)};
  }
};

Real abs(Real x) { return x.apply<math::AbsFOp>(); }
Real sqrt(Real x) { return x.apply<math::SqrtOp>(); }
Real round(Real x) { return x.apply<math::RoundEvenOp>(); }
Real reciprocal(Real x) { return x.like(1) / x; }
/// A NaN stays one.
Real clamp(Real x, double limit) { return x.unless(x > limit, limit).unless(x < -limit, -limit); }

/// `x`, negated if the sign bit of `sign` is set.
Real timesSignOf(Real x, Real sign) {
  Builder &b = *x.b;
  return x.withBits(b.bitXor(x.bits(), b.bitAnd(sign.bits(), x.like(-0.0).bits())));
}

/// The sum of `coefficient(n) * x^n` for `n` below `terms`.
Real series(Real x, int terms, function_ref<double(int)> coefficient) {
  Real sum = x.like(coefficient(terms - 1));
  for (int n = terms - 1; n-- > 0;)
    sum = sum * x + coefficient(n);
  return sum;
}

double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }
double alternating(int n) { return n % 2 ? -1 : 1; }

/// A small number, rounded by an addition that leaves the whole number in the sum's low bits.
class Rounded {
public:
  explicit Rounded(Real x) : sum(x + offset(x)) {}

  Real real() const { return sum - offset(sum); }
  Value integer() const { return sum.b->sub(sum.bits(), sum.like(offset(sum)).bits()); }

private:
  static double offset(Real x) { return std::ldexp(1.5, static_cast<int>(x.mantissaBits())); }

  Real sum;
};

Real twoToThe(Value exponent, Real like) {
  Builder &b = *like.b;
  return like.withBits(b.shiftLeft(b.add(exponent, like.bias()), like.mantissaBits()));
}

/// The number `2^exponent * (1 + excess)`.
struct Power {
  Value exponent;
  Real excess;

  /// `2^exponent * e^(high + low)`, for a sum within `ln(2) / 2` of zero. `high` goes in last, so
  /// that only one rounding of the excess counts.
  static Power of(Value exponent, Real high, Real low) {
    Real x = high + low;
    Real rest = series(x, x.isDouble() ? 8 : 6, [](int n) { return 1 / factorial(n + 2); });
    return {exponent, high + (low + x * x * rest)};
  }

  /// An `f32` takes two factors, to reach the subnormals and the infinity.
  Real value() const {
    Builder &b = *excess.b;
    if (excess.isDouble())
      return (excess + 1) * twoToThe(exponent, excess);
    Value half = b.binary<arith::ShRSIOp>(exponent, 1);
    return (excess + 1) * twoToThe(half, excess) * twoToThe(b.sub(exponent, half), excess);
  }
};

/// The first 9 bits of `ln(2)`, whose product with any number of 15 bits is exact.
constexpr double kLn2High = 0x1.63p-1, kLn2Low = numbers::ln2 - kLn2High;
/// Two to this power is past any `f32` result, and so is its reciprocal.
constexpr double kPastAnyResult = 160;

Power naturalPower(Real x) {
  // An `f64` goes further, so that the largest `f32` times the smallest power is still zero.
  x = clamp(x, x.isDouble() ? 4 * kPastAnyResult : kPastAnyResult);
  Rounded count(x * numbers::log2e);
  Real whole = count.real();
  return Power::of(count.integer(), x - whole * kLn2High, whole * -kLn2Low);
}

Real exp(Real x) { return naturalPower(x).value(); }

Real exp2(Real x) {
  x = clamp(x, kPastAnyResult);
  Rounded count(x);
  Real fraction = x - count.real();
  Real leading = Rounded(fraction * 0x1p12).real() * 0x1p-12;
  Real low = leading * kLn2Low + (fraction - leading) * numbers::ln2;
  return Power::of(count.integer(), leading * kLn2High, low).value();
}

/// In `f32`, `x` must be within 80 of zero.
Real expm1(Real x) {
  auto [exponent, excess] = naturalPower(x);
  Real scale = twoToThe(exponent, x);
  return (excess * scale + (scale - 1)).unless(x.equals(0), x);
}

/// Of an `f64` that is not subnormal. `unit` is the logarithm of e in the base.
Real logarithm(Real x, double unit = 1) {
  Builder &b = *x.b;
  // x = 2^exponent * m, with m from 1 / sqrt(2) to sqrt(2).
  Value above = b.sub(x.bits(), x.like(1 / numbers::sqrt2).bits());
  Value exponent = b.binary<arith::ShRSIOp>(above, x.mantissaBits());
  Real m = x.withBits(b.sub(x.bits(), b.shiftLeft(exponent, x.mantissaBits())));
  Real whole = {&b, b.createOrFold<arith::SIToFPOp>(b.getF64Type(), b.resize(exponent, 32))};
  // ln(m) = 2 atanh(s).
  Real s = (m - 1) / (m + 1);
  Real rest = s * series(s * s, 8, [&](int n) { return 2 * unit / (2 * n + 1); });
  return (whole * (numbers::ln2 * unit) + rest)
      .unless(x.is(FloatPredicate::UEQ, INFINITY), x)
      .unless(x.equals(0), -INFINITY)
      .unless(x < 0, NAN);
}

/// Where the sum would round, the logarithm rounds to `x`.
Real log1p(Real x) { return logarithm(x + 1).unless(abs(x) < 0x1p-28, x); }

/// With the special cases of C's `pow`.
Real pow(Real x, Real y) {
  Builder &b = *x.b;
  auto isWhole = [](Real each) { return round(each).equals(each); };
  Value isOdd = b.bitXor(isWhole(y), isWhole(y * 0.5));
  Real size = exp(y * logarithm(abs(x))).unless(b.bitAnd(x.equals(-1), isWhole(y)), 1);
  Value hasNoRoot = b.bitAnd(b.bitAnd(x<0, x> - INFINITY), b.bitXor(isWhole(y), 1));
  return size.unless(isOdd, timesSignOf(size, x))
      .unless(hasNoRoot, NAN)
      .unless(b.bitOr(x.equals(1), y.equals(0)), 1);
}

/// `sin(x + phase * pi)`, for an `f64` that holds an `f32`, however large.
Real sine(Real x, double phase) {
  // 1 / pi in digits of 28 bits, whose products with `x` are exact.
  constexpr std::array kDigits = {0x517cc1b, 0x727220a, 0x94fe13a, 0xbe8fa9a,
                                  0x6ee06db, 0x14acc9e, 0x21c820f};
  // The angle is (whole + fraction) * pi, less some full turns.
  Real whole = x.like(0), fraction = x.like(phase);
  for (auto [place, digit] : llvm::enumerate(kDigits)) {
    Real term = x * std::ldexp(digit, -28 * static_cast<int>(place + 1));
    term = term - round(term * 0.5) * 2;
    Real carry = round(fraction + term);
    // Where the two cancel, this order rounds nothing.
    fraction = (fraction - carry) + term;
    whole = whole + carry;
  }
  Real angle = fraction * numbers::pi;
  Real result =
      angle * series(angle * angle, 8, [](int n) { return alternating(n) / factorial(2 * n + 1); });
  return (-result).unless(round(whole * 0.5).equals(whole * 0.5), result);
}

Real tanh(Real x) {
  // From here on it rounds to 1.
  Real grown = expm1(abs(clamp(x, 10)) * 2);
  return timesSignOf(grown / (grown + 2), x);
}

/// Where `erfc` ends. Eager's GELU has been zero since before that.
constexpr double kErfcEnd = 5;

/// For `x` from 0 to `kErfcEnd`, with a relative error of 3e-10.
Real erfc(Real x) {
  // Interpolates erfc(x) exp(x^2) at the Chebyshev points of t = 2 / (2 + x).
  constexpr std::array kFit = {3.097259289891e-05, 0.2813638594808, 0.2898015465958,
                               0.1990214306119,    0.3694462748106, -0.4456778277304,
                               0.9856736138371,    -1.279955272857, 0.8489416758856,
                               -0.2899057380451,   0.04125946499025};
  return exp(-x * x) * series(x.like(2) / (x + 2), kFit.size(), [&](int n) { return kFit[n]; });
}

Real erf(Real x) {
  Real nearZero = x * series(x * x, 6, [](int n) {
                    return 2 * numbers::inv_sqrtpi * alternating(n) / (factorial(n) * (2 * n + 1));
                  });
  return timesSignOf(-erfc(abs(clamp(x, kErfcEnd))) + 1, x).unless(abs(x) < 0.25, nearZero);
}

Real gelu(Real x) {
  Real distance = abs(x) * (1 / numbers::sqrt2);
  Real tail = (erfc(distance) * 0.5).unless(distance > kErfcEnd, 0);
  return x * (-tail + 1).unless(x < 0, tail);
}

Real sigmoid(Real x) { return reciprocal(exp(-x) + 1); }

/// Scaled, so that neither approximation meets a subnormal that matters.
Real quickSigmoid(Real x) {
  constexpr double kShift = 32, kScale = 0x1p-32;
  Real divisor = (x * -numbers::log2e - kShift).apply<math::Exp2Op>() + kScale;
  Value inverse =
      arith::DivFOp::create(*x.b, x.like(1).value, divisor.value, arith::FastMathFlags::afn);
  return Real{x.b, inverse} * kScale;
}

Real geluByTanh(Real x, Real (*sigmoidOf)(Real)) {
  // (1 + tanh(u)) / 2 is the sigmoid of 2 u. Eager's is zero from before -2 u is 24.
  constexpr double kSlope = 2 * numbers::sqrt2 * numbers::inv_sqrtpi;
  Real exponent = x * (x * x * (-kSlope * 0.044715) - kSlope);
  return x * sigmoidOf(-exponent).unless(exponent > 24, 0);
}

/// In `f64` too, minus infinity gives NaN, as in eager.
Real silu(Real x) { return (x / (exp(-x) + 1)).unless(x.equals(-INFINITY), NAN); }

bool needsDoubles(Function function, bool toHalf) {
  switch (function) {
  case Function::exp_:
  case Function::exp2_:
  case Function::sqrt_:
    return false;
  case Function::sigmoid_:
  case Function::silu_:
  case Function::tanh_:
  case Function::erf_:
  case Function::gelu_:
  case Function::gelu_tanh_:
  case Function::rsqrt_:
    return !toHalf;
  default:
    return true;
  }
}

Real expand(Function function, bool isQuick, Real x, Real y) {
  auto *sigmoidOf = isQuick ? quickSigmoid : sigmoid;
  // clang-format off
  switch (function) {
  case Function::exp_:       return exp(x);
  case Function::exp2_:      return exp2(x);
  case Function::expm1_:     return expm1(x);
  case Function::log_:       return logarithm(x);
  case Function::log2_:      return logarithm(x, numbers::log2e);
  case Function::log1p_:     return log1p(x);
  case Function::sigmoid_:   return sigmoidOf(x);
  case Function::silu_:      return isQuick ? x * quickSigmoid(x) : silu(x);
  case Function::tanh_:      return tanh(x);
  case Function::erf_:       return erf(x);
  case Function::gelu_:      return gelu(x);
  case Function::gelu_tanh_: return geluByTanh(x, sigmoidOf);
  case Function::sin_:       return sine(x, 0).unless(x.equals(0), x);
  case Function::cos_:       return sine(x, 0.5);
  case Function::sqrt_:      return sqrt(x);
  case Function::rsqrt_:     return reciprocal(sqrt(x));
  case Function::pow_:       return pow(x, y);
  default:                   llvm_unreachable("not a transcendental function");
  }
  // clang-format on
}

} // namespace

Value importTranscendental(Builder &b, Function function, Accuracy accuracy,
                           ArrayRef<Value> operands) {
  bool widens = needsDoubles(function, accuracy != Accuracy::Single);
  auto reals = llvm::map_to_vector(operands, [&](Value operand) {
    return Real{&b, widens ? arith::ExtFOp::create(b, b.getF64Type(), operand) : operand};
  });
  Value result =
      expand(function, accuracy == Accuracy::QuickHalf, reals.front(), reals.back()).value;
  return widens ? arith::TruncFOp::create(b, b.getF32Type(), result) : result;
}

} // namespace fly
