#include "Analysis/Evaluate.h"

#include "llvm/ADT/APSInt.h"

namespace fly {
namespace {

constexpr auto kNearest = APFloat::rmNearestTiesToEven;

const llvm::fltSemantics &semanticsOf(Value value) {
  return cast<FloatType>(value.getType()).getFloatSemantics();
}

std::optional<APInt> evaluateInteger(Operation *op, ArrayRef<APInt> in) {
  unsigned width = elementBits(op->getResult(0).getType());
  const APInt &a = in.front(), &b = in.back();
  auto divisor = [&] { return b.isZero() ? APInt(width, 1) : b; };
  return llvm::TypeSwitch<Operation *, std::optional<APInt>>(op)
      .Case([&](arith::AddIOp) { return a + b; })
      .Case([&](arith::SubIOp) { return a - b; })
      .Case([&](arith::MulIOp) { return a * b; })
      .Case([&](arith::DivUIOp) { return a.udiv(divisor()); })
      .Case([&](arith::DivSIOp) { return a.sdiv(divisor()); })
      .Case([&](arith::RemUIOp) { return a.urem(divisor()); })
      .Case([&](arith::RemSIOp) { return a.srem(divisor()); })
      .Case([&](arith::FloorDivSIOp) {
        return llvm::APIntOps::RoundingSDiv(a, divisor(), APInt::Rounding::DOWN);
      })
      .Case([&](arith::AndIOp) { return a & b; })
      .Case([&](arith::OrIOp) { return a | b; })
      .Case([&](arith::XOrIOp) { return a ^ b; })
      .Case([&](arith::ShLIOp) { return a.shl(b); })
      .Case([&](arith::ShRUIOp) { return a.lshr(b); })
      .Case([&](arith::ShRSIOp) { return a.ashr(b); })
      .Case([&](arith::MinUIOp) { return llvm::APIntOps::umin(a, b); })
      .Case([&](arith::MinSIOp) { return llvm::APIntOps::smin(a, b); })
      .Case([&](arith::MaxUIOp) { return llvm::APIntOps::umax(a, b); })
      .Case([&](arith::MaxSIOp) { return llvm::APIntOps::smax(a, b); })
      .Case([&](arith::CmpIOp compare) {
        return APInt(1, arith::applyCmpPredicate(compare.getPredicate(), a, b));
      })
      .Case([&](arith::SelectOp) { return a.isOne() ? in[1] : in[2]; })
      .Case<arith::ExtSIOp, arith::IndexCastOp>([&](auto) { return a.sextOrTrunc(width); })
      .Case<arith::ExtUIOp, arith::TruncIOp, arith::BitcastOp>(
          [&](auto) { return a.zextOrTrunc(width); })
      .Case<arith::SIToFPOp, arith::UIToFPOp>([&](auto) {
        APFloat result(semanticsOf(op->getResult(0)));
        result.convertFromAPInt(a, isa<arith::SIToFPOp>(op), kNearest);
        return result.bitcastToAPInt();
      })
      .Default(std::nullopt);
}

APInt evaluateFloat(Operation *op, ArrayRef<APInt> in) {
  const llvm::fltSemantics &semantics = semanticsOf(op->getOperand(0));
  APFloat a(semantics, in.front()), b(semantics, in.back());
  bool flag = false;
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return {1, arith::applyCmpPredicate(compare.getPredicate(), a, b)};
  if (isa<arith::FPToSIOp, arith::FPToUIOp>(op)) {
    APSInt result(elementBits(op->getResult(0).getType()), isa<arith::FPToUIOp>(op));
    a.convertToInteger(result, APFloat::rmTowardZero, &flag);
    return std::move(result);
  }
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](arith::AddFOp) { a.add(b, kNearest); })
      .Case([&](arith::SubFOp) { a.subtract(b, kNearest); })
      .Case([&](arith::MulFOp) { a.multiply(b, kNearest); })
      .Case([&](arith::DivFOp) { a.divide(b, kNearest); })
      .Case([&](arith::NegFOp) { a.changeSign(); })
      .Case([&](math::AbsFOp) { a.clearSign(); })
      .Case([&](math::SqrtOp) {
        // A double has bits enough that rounding twice gives what rounding once would.
        a = APFloat(std::sqrt(a.convertToDouble()));
        a.convert(semantics, kNearest, &flag);
      })
      .Case([&](math::Exp2Op) {
        a = APFloat(std::exp2(a.convertToDouble()));
        a.convert(semantics, kNearest, &flag);
      })
      .Case([&](math::FloorOp) { a.roundToIntegral(APFloat::rmTowardNegative); })
      .Case([&](math::CeilOp) { a.roundToIntegral(APFloat::rmTowardPositive); })
      .Case([&](math::TruncOp) { a.roundToIntegral(APFloat::rmTowardZero); })
      .Case([&](math::RoundEvenOp) { a.roundToIntegral(kNearest); })
      .Case<arith::ExtFOp, arith::TruncFOp>(
          [&](auto) { a.convert(semanticsOf(op->getResult(0)), kNearest, &flag); });
  return a.bitcastToAPInt();
}

} // namespace

bool isArithmetic(Operation *op) {
  using namespace arith; // NOLINT(google-build-using-namespace)
  return isa<AddIOp, SubIOp, MulIOp, DivUIOp, DivSIOp, RemUIOp, RemSIOp, FloorDivSIOp, AndIOp,
             OrIOp, XOrIOp, ShLIOp, ShRUIOp, ShRSIOp, MinUIOp, MinSIOp, MaxUIOp, MaxSIOp, CmpIOp,
             SelectOp, ExtSIOp, ExtUIOp, TruncIOp, IndexCastOp, BitcastOp, SIToFPOp, UIToFPOp,
             FPToSIOp, FPToUIOp, CmpFOp, AddFOp, SubFOp, MulFOp, DivFOp, NegFOp, ExtFOp, TruncFOp,
             math::AbsFOp, math::SqrtOp, math::Exp2Op, math::FloorOp, math::CeilOp, math::TruncOp,
             math::RoundEvenOp>(op) &&
         op->getResult(0).getType().isIntOrIndexOrFloat();
}

APInt evaluate(Operation *op, ArrayRef<APInt> operands) {
  if (std::optional<APInt> result = evaluateInteger(op, operands))
    return *result;
  return evaluateFloat(op, operands);
}

} // namespace fly
