// Weights as `scale * code + offset`, for a product that scales the sum of a run.
#include "Decode/Subnormals.h"
#include "Decode/WeightEmitter.h"

namespace fly {
namespace {

/// A scale between these powers of two times a code is neither subnormal nor infinite.
constexpr int kLeastScale = -100, kMostScale = 100, kFinestCode = -20;

} // namespace

bool WeightEmitter::factor() {
  auto rounding = weight.getDefiningOp<arith::TruncFOp>();
  if (!rounding || !format.isBF16() || !rounding.getIn().getType().isF32() ||
      !emitter.kernel.machine.computesBFloatPairs)
    return false;
  // Gives the operand that the lanes share, and leaves the other.
  auto takeShared = [&](Value &value, Operation *op) -> Value {
    unsigned side = analysis.of(op->getOperand(1)).uniform ? 1 : 0;
    value = analysis.unaliased(op->getOperand(1 - side));
    return analysis.of(op->getOperand(side)).uniform ? op->getOperand(side) : Value();
  };
  Factors found;
  Value codes = analysis.unaliased(rounding.getIn());
  if (Operation *sum = codes.getDefiningOp(); isa_and_present<arith::AddFOp, arith::SubFOp>(sum)) {
    found.offset = takeShared(codes, sum);
    found.subtracts = isa<arith::SubFOp>(sum);
    if (!found.offset || (found.subtracts && found.offset != sum->getOperand(1)))
      return false;
  }
  auto multiply = codes.getDefiningOp<arith::MulFOp>();
  found.scale = multiply ? takeShared(codes, multiply) : Value();
  Recipe words = found.scale ? pairsOf(codes) : nullptr;
  if (!words || knownStep(emitter, codes) < kFinestCode)
    return false;
  if (found.offset) {
    found.ramp = findRamp(codes, format);
    if (!found.ramp || !canBeCentred(*found.ramp))
      return false;
  }
  pairs = words;
  factors = found;
  return true;
}

/// Whether it stays exact with any of its values as its zero.
bool WeightEmitter::canBeCentred(const Ramp &ramp) {
  double magic = std::exp2(format.getFPMantissaWidth() - 1);
  return !ramp.zero && ramp.step == 1 && ramp.base == std::floor(ramp.base) &&
         std::cmp_less_equal(ramp.table.values.size(), int64_t(magic));
}

/// NaN where the weights might be subnormal or infinite, and so differ by more than a rounding.
Value WeightEmitter::guarded(Value emitted, bool isSafe) {
  if (isSafe)
    return emitted;
  Value isHuge = b.compare(arith::CmpFPredicate::OGT, math::AbsFOp::create(b, emitted),
                           b.real(emitted.getType(), std::exp2(kMostScale)));
  return b.select(isHuge, b.real(emitted.getType(), NAN),
                  nanIfBelow(b, emitted, std::exp2(kLeastScale)));
}

WeightEmitter::Factored WeightEmitter::emitFactored() {
  if (!factor())
    return {emitWords(), b.real(b.getF32Type(), 1), Value()};
  auto isSafe = [&](Value each) { return knownStep(emitter, each) >= kLeastScale; };
  Value scale = guarded(emitter.emit(factors->scale), isSafe(factors->scale));
  if (!factors->offset)
    return {b.fromLanes(pairs()), scale, Value()};

  // The codes count from the one whose weight is nearest to zero. Then what is left of the offset
  // cancels no weight, and one that is zero adds no error, whatever its activation.
  Ramp ramp = *factors->ramp;
  Type f32 = b.getF32Type();
  Value offset = emitter.emit(factors->offset);
  if (!factors->subtracts)
    offset = arith::NegFOp::create(b, offset);
  Value centre = arith::DivFOp::create(b, offset, scale, arith::FastMathFlags::afn);
  double last = ramp.base + static_cast<double>(ramp.table.values.size() - 1);
  centre = b.binary<arith::MaxNumFOp>(centre, b.real(f32, ramp.base));
  centre = math::RoundEvenOp::create(b, b.binary<arith::MinNumFOp>(centre, b.real(f32, last)));
  Value rest = math::FmaOp::create(b, centre, scale, arith::NegFOp::create(b, offset));
  return {b.fromLanes(emitRamp(ramp, format, centre)), scale,
          guarded(rest, isSafe(factors->scale) && isSafe(factors->offset))};
}

} // namespace fly
