// An estimate is written once, for any type of number. With `double` it ranks blockings. With
// `Formula` it writes itself down, so that benchmarks/fit_*.py can fit its constants again.
#pragma once

#include "Prelude.h"

namespace fly {

struct Fitted {
  StringLiteral name;
  double value;

  explicit operator double() const { return value; }
};

/// A number, `{name: value}` for a fitted constant, or `[operator, left, right]`.
class Formula {
public:
  Formula(double number) : tree(number) {} // NOLINT(google-explicit-constructor)
  explicit Formula(const Fitted &constant) : tree(json::Object{{constant.name, constant.value}}) {}

  friend Formula operator+(const Formula &left, const Formula &right) { return {"+", left, right}; }
  friend Formula operator*(const Formula &left, const Formula &right) { return {"*", left, right}; }
  friend Formula operator/(const Formula &left, const Formula &right) { return {"/", left, right}; }
  friend Formula pow(const Formula &base, double exponent) { return {"**", base, exponent}; }
  friend json::Value toJSON(const Formula &formula) { return formula.tree; }

private:
  Formula(StringLiteral operation, const Formula &left, const Formula &right)
      : tree(json::Array{operation, left.tree, right.tree}) {}

  json::Value tree;
};

} // namespace fly
