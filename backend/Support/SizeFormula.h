#pragma once

#include "Prelude.h"
#include "Runtime/SizeFormula.h"

namespace fly {

using runtime::SizeFormula;

SizeFormula formulaOfAffine(AffineExpr expr);

} // namespace fly
