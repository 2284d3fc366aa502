#include "Import/Sizes.h"

#include "Support/Error.h"

namespace fly {

IndexExpr indexOf(AffineExpr size, ArrayRef<IndexExpr> symbols) {
  if (auto constant = dyn_cast<AffineConstantExpr>(size))
    return constant.getValue();
  if (auto symbol = dyn_cast<AffineSymbolExpr>(size))
    return symbols[symbol.getPosition()];
  auto binary = cast<AffineBinaryOpExpr>(size);
  IndexExpr left = indexOf(binary.getLHS(), symbols), right = indexOf(binary.getRHS(), symbols);
  AffineExprKind kind = size.getKind();
  if (kind == AffineExprKind::Add || kind == AffineExprKind::Mul)
    return kind == AffineExprKind::Add ? left + right : left * right;
  if (right.range().high <= 0)
    fail("a size is divided by a number that is not positive");
  if (kind == AffineExprKind::Mod)
    return left.mod(right);
  return (kind == AffineExprKind::CeilDiv ? left + right - 1 : left).floorDiv(right);
}

Indices indicesOf(ArrayRef<AffineExpr> sizes, ArrayRef<IndexExpr> symbols) {
  return llvm::map_to_vector<4>(sizes, [&](AffineExpr size) { return indexOf(size, symbols); });
}

} // namespace fly
