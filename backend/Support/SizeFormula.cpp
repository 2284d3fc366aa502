#include "Support/SizeFormula.h"

#include "Support/Json.h"

namespace fly {
namespace {

using Kind = SizeFormula::Kind;

constexpr std::pair<Kind, StringLiteral> kOperators[] = {
    {Kind::Add, "+"},    {Kind::Multiply, "*"}, {Kind::FloorDivide, "//"},
    {Kind::Modulo, "%"}, {Kind::Min, "min"},    {Kind::Max, "max"}};

} // namespace

SizeFormula SizeFormula::fromJson(const json::Value &source) {
  if (!source.getAsArray())
    return constant(asInteger(source));
  const json::Array &parts = asArray(source);
  if (parts.size() == 2 && parts[0] == "s")
    return {Kind::Symbol, asInteger(parts[1]), {}};
  for (auto [kind, spelling] : kOperators)
    if (parts.size() == 3 && asString(parts[0]) == spelling)
      return {kind, 0, {fromJson(parts[1]), fromJson(parts[2])}};
  fail("malformed size {0}", source);
}

SizeFormula SizeFormula::fromAffine(AffineExpr expr) {
  if (auto number = dyn_cast<AffineConstantExpr>(expr))
    return constant(number.getValue());
  if (auto symbol = dyn_cast<AffineSymbolExpr>(expr))
    return {Kind::Symbol, symbol.getPosition(), {}};
  auto binary = cast<AffineBinaryOpExpr>(expr);
  auto combine = [&](Kind kind) {
    return SizeFormula{kind, 0, {fromAffine(binary.getLHS()), fromAffine(binary.getRHS())}};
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
    return fromAffine((binary.getLHS() + binary.getRHS() - 1).floorDiv(binary.getRHS()));
  }
}

json::Value SizeFormula::toJson() const {
  if (kind == Kind::Symbol)
    return json::Array{"s", value};
  for (auto [candidate, spelling] : kOperators)
    if (candidate == kind)
      return json::Array{spelling, operands[0].toJson(), operands[1].toJson()};
  return value;
}

int64_t SizeFormula::evaluate(ArrayRef<int64_t> symbols) const {
  if (kind == Kind::Constant)
    return value;
  if (kind == Kind::Symbol) {
    if (static_cast<size_t>(value) >= symbols.size())
      fail("size symbol s{0} has no value", value);
    return symbols[value];
  }
  int64_t left = operands[0].evaluate(symbols), right = operands[1].evaluate(symbols), result = 0;
  switch (kind) {
  case Kind::Min:
    return std::min(left, right);
  case Kind::Max:
    return std::max(left, right);
  case Kind::Add:
  case Kind::Multiply:
    if (kind == Kind::Add ? llvm::AddOverflow(left, right, result)
                          : llvm::MulOverflow(left, right, result))
      fail("a size overflows 64 bits");
    return result;
  default:
    if (right == 0 || llvm::divideSignedWouldOverflow(left, right))
      fail("a size is divided by {0}", right);
    result = llvm::divideFloorSigned(left, right);
    return kind == Kind::FloorDivide ? result : left - result * right;
  }
}

void SizeFormula::walk(function_ref<void(const SizeFormula &)> visit) const {
  visit(*this);
  for (const SizeFormula &operand : operands)
    operand.walk(visit);
}

} // namespace fly
