// The part of LaneAnalysis that follows index arithmetic.
#include "Analysis/LaneAnalysis.h"

namespace fly {
namespace {

using MaybeIndex = std::optional<LaneIndex>;
using MaybeExpr = std::optional<IndexExpr>;

MaybeExpr powerOfTwo(const IndexExpr &exponent) {
  constexpr uint64_t kLargestShift = 40;
  std::optional<int64_t> count = exponent.asConstant();
  if (!count || static_cast<uint64_t>(*count) > kLargestShift)
    return std::nullopt;
  return int64_t(1) << *count;
}

/// The exact result of a binary op, ignoring that it may not fit its type.
MaybeExpr combine(Operation *op, const IndexExpr &left, const IndexExpr &right) {
  // Index arithmetic never wraps, and is divided only by sizes. Other integers have to prove it.
  bool trusted = op->getResult(0).getType().isIndex();
  bool divisible = trusted || (left.range().low >= 0 && right.range().low > 0);
  auto multiply = [&](const MaybeExpr &by) -> MaybeExpr {
    auto magnitude = [](const IndexExpr &expr) {
      return std::max(-static_cast<double>(expr.range().low),
                      static_cast<double>(expr.range().high));
    };
    if (!by || (!trusted && magnitude(left) * magnitude(*by) > 0x1p62))
      return std::nullopt;
    return left * *by;
  };
  return llvm::TypeSwitch<Operation *, MaybeExpr>(op)
      .Case([&](arith::AddIOp) { return left + right; })
      .Case([&](arith::SubIOp) { return left - right; })
      .Case([&](arith::MulIOp) { return multiply(right); })
      .Case([&](arith::ShLIOp) { return multiply(powerOfTwo(right)); })
      .Case<arith::DivUIOp, arith::FloorDivSIOp>(
          [&](auto) { return divisible ? left.floorDiv(right) : MaybeExpr(); })
      .Case([&](arith::RemUIOp) { return divisible ? left.mod(right) : MaybeExpr(); })
      .Case<arith::ShRUIOp, arith::ShRSIOp>([&](auto) {
        MaybeExpr divisor = powerOfTwo(right);
        return divisor && left.range().low >= 0 ? left.floorDiv(*divisor) : MaybeExpr();
      })
      .Case([&](arith::AndIOp) {
        std::optional<int64_t> mask = right.asConstant();
        return mask && *mask > 0 && llvm::isMask_64(*mask) ? left.mod(*mask + 1) : MaybeExpr();
      })
      .Default(std::nullopt);
}

MaybeIndex eachLane(size_t lanes, function_ref<MaybeExpr(size_t)> exprOf) {
  SmallVector<IndexExpr> exprs;
  for (size_t lane = 0; lane < lanes; ++lane) {
    MaybeExpr expr = exprOf(lane);
    if (!expr)
      return std::nullopt;
    exprs.push_back(*expr);
  }
  return LaneIndex::of(exprs);
}

/// For `difference` against 0: the outcome if it is known, and a number that is the same in two
/// lanes only if their outcomes are.
std::pair<std::optional<bool>, int64_t> compareWithZero(arith::CmpIPredicate predicate,
                                                        const IndexExpr &difference) {
  using Predicate = arith::CmpIPredicate;
  int64_t granule = std::max<int64_t>(difference.withoutConstant().knownDivisor(), 1);
  if (predicate == Predicate::eq || predicate == Predicate::ne) {
    Interval range = difference.range();
    std::optional<bool> outcome;
    if (range.low > 0 || range.high < 0 || difference.getConstant() % granule != 0)
      outcome = predicate == Predicate::ne;
    else if (range.low == range.high)
      outcome = predicate == Predicate::eq;
    return {outcome, difference.getConstant()};
  }
  auto isOneOf = [&](std::initializer_list<Predicate> some) {
    return llvm::is_contained(some, predicate);
  };
  // d <= 0 is d - 1 < 0, and the other two are negations.
  IndexExpr tested =
      difference - isOneOf({Predicate::sle, Predicate::ule, Predicate::sgt, Predicate::ugt});
  bool negated = isOneOf({Predicate::sge, Predicate::uge, Predicate::sgt, Predicate::ugt});
  std::optional<bool> outcome;
  if (Interval range = tested.range(); range.high < 0 || range.low >= 0)
    outcome = (range.high < 0) != negated;
  return {outcome, llvm::divideFloorSigned(tested.getConstant(), granule)};
}

} // namespace

std::optional<LaneIndex> LaneIndex::of(ArrayRef<IndexExpr> lanes) {
  IndexExpr base = lanes.front().withoutConstant();
  if (llvm::any_of(lanes, [&](const IndexExpr &lane) { return lane.withoutConstant() != base; }))
    return std::nullopt;
  return LaneIndex{base, PerLane<int64_t>::build(
                             lanes.size(), [&](size_t lane) { return lanes[lane].getConstant(); })};
}

Interval LaneIndex::range() const {
  auto [lowest, highest] = std::ranges::minmax(offsets.all());
  return {(base + lowest).range().low, (base + highest).range().high};
}

std::optional<LaneIndex> LaneAnalysis::indexOf(Operation *op, Operands operands) {
  Type type = op->getResult(0).getType();
  bool isSelect = isa<arith::SelectOp>(op);
  Operands values = operands.drop_front(isSelect ? 1 : 0);
  if (!type.isIntOrIndex() || elementBits(type) == 1 || (isSelect && !operands[0]->constant) ||
      llvm::any_of(values, [](const LaneInfo *each) { return !each->index; }))
    return std::nullopt;

  const LaneIndex &left = *values.front()->index, &right = *values.back()->index;
  size_t lanes = std::max(left.offsets.size(), right.offsets.size());
  MaybeIndex result;
  if (isSelect) {
    const PerLane<APInt> &condition = *operands[0]->constant;
    result = eachLane(std::max(lanes, condition.size()), [&](size_t lane) {
      return condition[lane].isOne() ? left[lane] : right[lane];
    });
  } else if (isa<CheckIndexOp>(op)) {
    if (left.range().within(0, right.range().low - 1))
      result = left;
  } else if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op) ||
             (isa<arith::ExtUIOp>(op) && left.range().low >= 0)) {
    result = left;
  } else if (values.size() == 2) {
    result = eachLane(lanes, [&](size_t lane) { return combine(op, left[lane], right[lane]); });
  }

  int64_t limit = int64_t(1) << std::min(elementBits(type) - 1, 61U);
  if (result && !type.isIndex() && !result->range().within(-limit, limit - 1))
    return std::nullopt;
  return result;
}

void LaneAnalysis::compareIndices(arith::CmpIOp compare, Operands operands, LaneInfo &result) {
  if (!operands[0]->hasStructure() || !operands[1]->hasStructure())
    return;
  const LaneIndex &left = *operands[0]->index, &right = *operands[1]->index;
  bool isUnsigned = compare.getPredicate() >= arith::CmpIPredicate::ult;
  if (isUnsigned && (left.range().low < 0 || right.range().low < 0))
    return;

  SmallVector<APInt, 1> outcomes;
  SmallVector<int64_t> classes;
  for (size_t lane = 0; lane < std::max(left.offsets.size(), right.offsets.size()); ++lane) {
    auto [outcome, laneClass] = compareWithZero(compare.getPredicate(), left[lane] - right[lane]);
    if (outcome)
      outcomes.emplace_back(1, *outcome);
    classes.push_back(laneClass);
  }
  if (outcomes.size() == classes.size())
    result.constant = PerLane<APInt>(outcomes);
  result.uniform = llvm::all_equal(classes);
}

} // namespace fly
