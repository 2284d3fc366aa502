#include "Analysis/Evaluate.h"
#include "Analysis/ValueFacts.h"
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

/// Whether a value depends on what a tensor holds, and not only on the position.
class DataDependence {
public:
  bool of(Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    Operation *op = value.getDefiningOp();
    bool depends = op ? isa<LoadOp, ReduceOp>(op) ||
                            llvm::any_of(op->getOperands(), [&](Value each) { return of(each); })
                      : !value.getType().isIndex() &&
                            isa<ContractOp, AttendOp>(value.getParentRegion()->getParentOp());
    return known[value] = depends;
  }

private:
  DenseMap<Value, bool> known;
};

/// `source >> shift`, cut to `width` bits. A null shift is 0.
struct Slice {
  Value source, shift;
  unsigned width;
  /// Whether nothing of the source is left above it.
  bool reachesTop;
};

Slice sliceOf(Value value) {
  unsigned bits = elementBits(value.getType());
  Slice slice = {value, Value(), bits, true};
  APInt number;
  if (auto masked = value.getDefiningOp<arith::AndIOp>();
      masked && matchPattern(masked.getRhs(), m_ConstantInt(&number)) && number.isMask())
    slice = {masked.getLhs(), Value(), number.countr_one(), false};
  if (auto shifted = slice.source.getDefiningOp<arith::ShRUIOp>()) {
    slice.source = shifted.getLhs();
    slice.shift = shifted.getRhs();
    if (slice.reachesTop && matchPattern(slice.shift, m_ConstantInt(&number)) && number.ult(bits))
      slice.width -= number.getZExtValue();
  }
  return slice;
}

class Merger {
public:
  Merger(arith::SelectOp select, DataDependence &data)
      : b(select), condition(select.getCondition()), data(data) {}

  bool areAlike(Value onTrue, Value onFalse) {
    Operation *first = onTrue.getDefiningOp(), *second = onFalse.getDefiningOp();
    if (!first || !second || first->getName() != second->getName() ||
        onTrue.getType() != onFalse.getType() || !data.of(onTrue) || !data.of(onFalse) ||
        !llvm::equal(first->getOperandTypes(), second->getOperandTypes()) ||
        first->getAttrDictionary() != second->getAttrDictionary())
      return false;
    // Loads at addresses that follow from the position are better left contiguous.
    if (isa<LoadOp, LookupOp>(first))
      return first->getOperand(0) == second->getOperand(0) && data.of(first->getOperand(1)) &&
             data.of(second->getOperand(1));
    if (isa<CheckIndexOp>(first))
      return first->getOperand(1) == second->getOperand(1);
    return isArithmetic(first);
  }

  /// Null unless both are slices of one integer, and one mask serves both.
  Value mergeSlices(Value onTrue, Value onFalse) {
    if (!onTrue.getType().isInteger() || !data.of(onTrue))
      return {};
    Slice first = sliceOf(onTrue), second = sliceOf(onFalse);
    unsigned width = std::max(first.width, second.width);
    auto suits = [&](const Slice &slice) {
      return (slice.width == width || slice.reachesTop) && !(slice.shift && data.of(slice.shift));
    };
    if (first.source != second.source || !suits(first) || !suits(second))
      return {};
    Value zero = b.integer(onTrue.getType(), 0);
    Value shift =
        b.select(condition, first.shift ? first.shift : zero, second.shift ? second.shift : zero);
    Value mask =
        b.constant(zero.getType(), APInt::getLowBitsSet(elementBits(zero.getType()), width));
    return b.bitAnd(b.shiftRight(first.source, shift), mask);
  }

  Value merge(Value onTrue, Value onFalse) {
    if (onTrue == onFalse)
      return onTrue;
    if (Value known = merged.lookup({onTrue, onFalse}))
      return known;
    Value result = mergeSlices(onTrue, onFalse);
    if (result)
      return merged[{onTrue, onFalse}] = result;
    if (budget-- > 0 && areAlike(onTrue, onFalse)) {
      SmallVector<Value> operands;
      for (auto [first, second] : llvm::zip_equal(onTrue.getDefiningOp()->getOperands(),
                                                  onFalse.getDefiningOp()->getOperands()))
        operands.push_back(merge(first, second));
      Operation *op = b.clone(*onTrue.getDefiningOp());
      op->setOperands(operands);
      result = op->getResult(0);
    } else {
      result = arith::SelectOp::create(b, condition, onTrue, onFalse);
    }
    return merged[{onTrue, onFalse}] = result;
  }

private:
  Builder b;
  Value condition;
  DataDependence &data;
  DenseMap<std::pair<Value, Value>, Value> merged;
  /// Keeps the work for each select constant.
  int budget = 256;
};

/// In a chain of selects on `x == c` that lists every value of `x`, as strided writes that fill
/// a tensor give, the last test always holds.
void dropUnreachableDefault(arith::SelectOp head, ValueFacts &facts) {
  constexpr size_t kLongestChain = 64;
  Value subject;
  llvm::SmallDenseSet<APInt> tested;
  for (arith::SelectOp select = head; select && tested.size() < kLongestChain;
       select = select.getFalseValue().getDefiningOp<arith::SelectOp>()) {
    auto compare = select.getCondition().getDefiningOp<arith::CmpIOp>();
    APInt value;
    if (!compare || compare.getPredicate() != arith::CmpIPredicate::eq ||
        !matchPattern(compare.getRhs(), m_ConstantInt(&value)) ||
        (subject && subject != compare.getLhs()) || (select != head && !select->hasOneUse()))
      return;
    subject = compare.getLhs();
    llvm::ConstantRange range = facts.of(subject).range;
    if (range.contains(value))
      tested.insert(value);
    if (!range.isSizeLargerThan(tested.size())) {
      select.replaceAllUsesWith(select.getTrueValue());
      return;
    }
  }
}

} // namespace

void mergeSelects(KernelOp kernel) {
  cleanUp(kernel);
  ValueFacts facts(kernel);
  kernel.walk([&](arith::SelectOp select) { dropUnreachableDefault(select, facts); });
  cleanUp(kernel);

  DataDependence data;
  kernel.walk([&](arith::SelectOp select) {
    Value onTrue = select.getTrueValue(), onFalse = select.getFalseValue();
    Merger merger(select, data);
    if (data.of(select.getCondition()))
      return;
    if (Value slice = merger.mergeSlices(onTrue, onFalse))
      select.replaceAllUsesWith(slice);
    else if (onTrue.hasOneUse() && onFalse.hasOneUse() && merger.areAlike(onTrue, onFalse))
      select.replaceAllUsesWith(merger.merge(onTrue, onFalse));
  });
  cleanUp(kernel);
}

} // namespace fly
