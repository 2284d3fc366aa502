#include "Runtime/SizeFormula.h"

#include "Runtime/Error.h"

#include <limits>

namespace fly::runtime {

using Kind = SizeFormula::Kind;

SizeFormula SizeFormula::combine(Kind kind, SizeFormula left, SizeFormula right) {
  if (kind == Kind::Add || kind == Kind::Multiply) {
    SizeFormula neutral = constant(kind == Kind::Multiply);
    if (left == neutral)
      return right;
    if (right == neutral)
      return left;
  }
  bool isFixed = left.isConstant() && right.isConstant();
  SizeFormula result = {kind, 0, {std::move(left), std::move(right)}};
  return isFixed ? constant(result.evaluate({})) : result;
}

int64_t SizeFormula::evaluate(Integers symbols) const {
  if (kind == Kind::Constant)
    return value;
  if (kind == Kind::Symbol) {
    if (static_cast<size_t>(value) >= symbols.size())
      refuse("size symbol s", value, " has no value");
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
    if (kind == Kind::Add ? __builtin_add_overflow(left, right, &result)
                          : __builtin_mul_overflow(left, right, &result))
      refuse("a size overflows 64 bits");
    return result;
  default:
    if (right == 0 || (right == -1 && left == std::numeric_limits<int64_t>::min()))
      refuse("a size is divided by ", right);
    result = left / right - (left % right != 0 && (left < 0) != (right < 0));
    return kind == Kind::FloorDivide ? result : left - result * right;
  }
}

void SizeFormula::walk(const std::function<void(const SizeFormula &)> &visit) const {
  visit(*this);
  for (const SizeFormula &operand : operands)
    operand.walk(visit);
}

SizeFormula operator+(SizeFormula left, SizeFormula right) {
  return SizeFormula::combine(Kind::Add, std::move(left), std::move(right));
}

SizeFormula operator-(SizeFormula left, SizeFormula right) {
  return std::move(left) + std::move(right) * SizeFormula::constant(-1);
}

SizeFormula operator*(SizeFormula left, SizeFormula right) {
  return SizeFormula::combine(Kind::Multiply, std::move(left), std::move(right));
}

std::vector<int64_t> evaluate(std::span<const SizeFormula> formulas, Integers symbols) {
  std::vector<int64_t> values;
  values.reserve(formulas.size());
  for (const SizeFormula &formula : formulas)
    values.push_back(formula.evaluate(symbols));
  return values;
}

} // namespace fly::runtime
