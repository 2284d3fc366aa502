#include "Support/SizeFormula.h"

namespace fly {

using Kind = SizeFormula::Kind;

SizeFormula formulaOfAffine(AffineExpr expr) {
  if (auto number = dyn_cast<AffineConstantExpr>(expr))
    return SizeFormula::constant(number.getValue());
  if (auto symbol = dyn_cast<AffineSymbolExpr>(expr))
    return {Kind::Symbol, symbol.getPosition(), {}};
  auto binary = cast<AffineBinaryOpExpr>(expr);
  auto combine = [&](Kind kind) {
    return SizeFormula{
        kind, 0, {formulaOfAffine(binary.getLHS()), formulaOfAffine(binary.getRHS())}};
  };
  switch (expr.getKind()) {
  case AffineExprKind::Add:
    return combine(Kind::Add);
  case AffineExprKind::Mul:
    return combine(Kind::Multiply);
  case AffineExprKind::Mod:
    return combine(Kind::Modulo);
  case AffineExprKind::FloorDiv:
    return combine(Kind::FloorDivide);
  default:
    return formulaOfAffine((binary.getLHS() + binary.getRHS() - 1).floorDiv(binary.getRHS()));
  }
}

} // namespace fly
