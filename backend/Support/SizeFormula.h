#pragma once

#include "Prelude.h"
#include "Runtime/SizeFormula.h"

namespace fly {

using runtime::SizeFormula;

/// From an integer, ["s", symbol] or [operator, left, right].
SizeFormula formulaOfJson(const json::Value &source);
SizeFormula formulaOfAffine(AffineExpr expr);

} // namespace fly
