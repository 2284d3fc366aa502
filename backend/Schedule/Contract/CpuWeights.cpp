#include "Schedule/Contract/CpuWeights.h"

#include "Decode/Subnormals.h"

namespace fly {
namespace {

std::optional<FieldLayout> layoutOfCode(DecodeEmitter &terms, Value weight) {
  Value code = terms.tables().codeOf(weight);
  return code ? terms.analysis.fieldsOf(code) : std::nullopt;
}

/// Puts the codes that lie at the same place in neighbouring bytes side by side, so that a vector
/// of them takes one shift.
SmallVector<int64_t> orderByShift(DecodeEmitter &terms, Value weight) {
  std::optional<FieldLayout> layout = layoutOfCode(terms, weight);
  int64_t lanes = terms.analysis.lanes;
  if (!layout || layout->fields.size() != 1)
    return {0};
  const PerLane<int64_t> &positions = layout->fields.front().positions;
  for (int64_t inByte = 2; inByte * terms.kernel.machine.vectorFloats <= lanes; inByte *= 2)
    if (positions[inByte] - positions[0] == 8)
      return llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
        return lane % (lanes / inByte) * inByte + lane / (lanes / inByte);
      });
  return {0};
}

bool looksUpFloats(DecodeEmitter &terms, Value value) {
  if (!value.getType().isF32() || !value.getDefiningOp() || terms.analysis.of(value).uniform)
    return false;
  if (terms.tables().plan(value))
    return true;
  if (Value alias = terms.analysis.of(value).alias)
    return looksUpFloats(terms, alias);
  auto multiply = value.getDefiningOp<arith::MulFOp>();
  return multiply &&
         (terms.analysis.of(multiply.getRhs()).uniform ? looksUpFloats(terms, multiply.getLhs())
                                                       : looksUpFloats(terms, multiply.getRhs()));
}

/// Floats that are looked up in planes of bytes come out with the two halves of the codes taking
/// turns, four at a time. In that order they need no move between the halves of a register.
SmallVector<int64_t> withHalvesInTurn(ArrayRef<int64_t> order) {
  if (order.size() != 32)
    return llvm::to_vector(order);
  return llvm::map_to_vector(
      llvm::seq(32), [&](int lane) { return order[lane / 4 % 2 * 16 + lane / 8 * 4 + lane % 4]; });
}

} // namespace

Value unrounded(DecodeEmitter &terms, Value weight) {
  auto extend = weight.getDefiningOp<arith::ExtFOp>();
  auto rounding = extend ? extend.getIn().getDefiningOp<arith::TruncFOp>() : nullptr;
  if (!rounding)
    return weight;
  if (!rounding.getType().isF16() || !roundsSubnormals(terms, rounding))
    return rounding.getIn();
  // In tables that are worked out while compiling, the rounding is free.
  std::optional<TablePlan> table = terms.tables().plan(weight);
  Value guarded = table && table->rowCode ? Value() : nanIfSubnormal(terms, rounding);
  return guarded ? guarded : weight;
}

bool looksUpInPlanes(DecodeEmitter &terms, Value weight) {
  return terms.kernel.machine.permutesOnlyBytes && looksUpFloats(terms, weight);
}

bool joinsLongCode(DecodeEmitter &terms, Value weight) {
  constexpr unsigned kShortCodeBits = 4;
  std::optional<FieldLayout> layout = layoutOfCode(terms, weight);
  return layout && layout->fields.size() > 1 && layout->usedBits() > kShortCodeBits;
}

SmallVector<int64_t> cheapestOrder(DecodeEmitter &terms, Value weight) {
  SmallVector<int64_t> order = orderByShift(terms, weight);
  return looksUpInPlanes(terms, weight) ? withHalvesInTurn(order) : order;
}

} // namespace fly
