// The graph's sizes as index expressions.
#pragma once

#include "Analysis/IndexExpr.h"

namespace fly {

IndexExpr indexOf(AffineExpr size, ArrayRef<IndexExpr> symbols);
Indices indicesOf(ArrayRef<AffineExpr> sizes, ArrayRef<IndexExpr> symbols);

} // namespace fly
