#pragma once

#include "Prelude.h"

namespace fly {

/// A size as a function of size symbols, in the form that is stored and evaluated at launch.
/// As JSON it is an integer, ["s", symbol] or [operator, left, right].
struct SizeFormula {
  enum class Kind : uint8_t { Constant, Symbol, Add, Multiply, FloorDivide, Modulo, Min, Max };

  Kind kind = Kind::Constant;
  int64_t value = 0;
  std::vector<SizeFormula> operands;

  static SizeFormula constant(int64_t value) { return {Kind::Constant, value, {}}; }
  static SizeFormula fromJson(const json::Value &source);
  static SizeFormula fromAffine(AffineExpr expr);
  json::Value toJson() const;

  int64_t evaluate(ArrayRef<int64_t> symbols) const;
  bool isConstant() const { return kind == Kind::Constant; }

  /// Visits this formula and all its parts.
  void walk(function_ref<void(const SizeFormula &)> visit) const;

  bool operator==(const SizeFormula &other) const = default;
};

} // namespace fly
