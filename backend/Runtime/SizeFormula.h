#pragma once

#include "Runtime/Tensor.h"

#include <functional>
#include <vector>

namespace fly::runtime {

/// A size as a function of symbols, in the form that is stored and evaluated at launch.
struct SizeFormula {
  /// Packages store these numbers.
  enum class Kind : uint8_t { Constant, Symbol, Add, Multiply, FloorDivide, Modulo, Min, Max };

  Kind kind = Kind::Constant;
  int64_t value = 0;
  std::vector<SizeFormula> operands;

  static SizeFormula constant(int64_t value) { return {Kind::Constant, value, {}}; }
  static SizeFormula symbol(int64_t position) { return {Kind::Symbol, position, {}}; }
  /// Folds constants.
  static SizeFormula combine(Kind kind, SizeFormula left, SizeFormula right);

  int64_t evaluate(Integers symbols) const;
  bool isConstant() const { return kind == Kind::Constant; }

  /// Visits this formula and all its parts.
  void walk(const std::function<void(const SizeFormula &)> &visit) const;

  bool operator==(const SizeFormula &other) const = default;
};

SizeFormula operator+(SizeFormula left, SizeFormula right);
SizeFormula operator-(SizeFormula left, SizeFormula right);
SizeFormula operator*(SizeFormula left, SizeFormula right);

std::vector<int64_t> evaluate(std::span<const SizeFormula> formulas, Integers symbols);

} // namespace fly::runtime
