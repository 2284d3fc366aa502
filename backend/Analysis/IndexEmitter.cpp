#include "Analysis/IndexEmitter.h"

namespace fly {

Value IndexEmitter::emit(const IndexExpr &expr, Resolver resolve) {
  IndexExpr::Key key = expr.key();
  if (Value known = built.lookup(key))
    return known;
  Value result = builder.integer(type, 0);
  for (const IndexExpr::Term &term : expr.getTerms())
    result = builder.add(result, builder.mul(emitAtom(*term.atom, resolve), term.coefficient));
  result = builder.add(result, expr.getConstant());
  return built[key] = result;
}

Value IndexEmitter::emitAtom(const IndexAtom &atom, Resolver resolve) {
  if (Value known = built.lookup(atom.key))
    return known;
  Value result;
  if (atom.kind == IndexAtom::Kind::Variable) {
    result = variables.lookup(atom.id);
    if (!result)
      result = resolve(atom.id);
  } else if (atom.kind == IndexAtom::Kind::Product) {
    result = builder.integer(type, 1);
    for (const AtomRef &factor : atom.factors)
      result = builder.mul(result, emitAtom(*factor, resolve));
  } else {
    Value left = emit(atom.left, resolve), right = emit(atom.right, resolve);
    bool isMod = atom.kind == IndexAtom::Kind::Mod;
    if (atom.left.range().low >= 0) {
      result = isMod ? builder.binary<arith::RemUIOp>(left, right)
                     : builder.binary<arith::DivUIOp>(left, right);
    } else {
      result = builder.binary<arith::FloorDivSIOp>(left, right);
      if (isMod)
        result = builder.sub(left, builder.mul(result, right));
    }
  }
  return built[atom.key] = result;
}

} // namespace fly
