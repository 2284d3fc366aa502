#include "Support/SizeFormula.h"

#include "Support/Json.h"

namespace fly {
namespace {

using Kind = SizeFormula::Kind;

constexpr std::pair<Kind, StringLiteral> kOperators[] = {
    {Kind::Add, "+"},    {Kind::Multiply, "*"}, {Kind::FloorDivide, "//"},
    {Kind::Modulo, "%"}, {Kind::Min, "min"},    {Kind::Max, "max"}};

} // namespace

SizeFormula formulaOfJson(const json::Value &source) {
  if (!source.getAsArray())
    return SizeFormula::constant(asInteger(source));
  const json::Array &parts = asArray(source);
  if (parts.size() == 2 && parts[0] == "s")
    return {Kind::Symbol, asInteger(parts[1]), {}};
  for (auto [kind, spelling] : kOperators)
    if (parts.size() == 3 && asString(parts[0]) == spelling)
      return {kind, 0, {formulaOfJson(parts[1]), formulaOfJson(parts[2])}};
  fail("malformed size {0}", source);
}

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
