#include "Analysis/ValueFacts.h"

#include "Dialect/Builder.h"

#include "llvm/IR/InstrTypes.h"

namespace fly {
namespace {

using llvm::ConstantRange;
using llvm::KnownBits;

Facts fromRange(const ConstantRange &range) { return {range.toKnownBits(), range}; }

Facts anything(unsigned width) { return fromRange(ConstantRange::getFull(width)); }

Facts either(const Facts &a, const Facts &b) {
  return {a.bits.intersectWith(b.bits), a.range.unionWith(b.range)};
}

Facts between(Interval interval) {
  return fromRange(
      ConstantRange::getNonEmpty(APInt(64, interval.low), APInt(64, interval.high) + 1));
}

Facts sharpened(const Facts &facts) {
  // A contradiction means an undefined result, such as that of an oversized shift. A select
  // discards it, but nothing may be concluded from it.
  unsigned width = facts.range.getBitWidth();
  if (facts.bits.hasConflict() || facts.range.isEmptySet())
    return anything(width);
  ConstantRange range = facts.range.intersectWith(ConstantRange::fromKnownBits(facts.bits, false));
  if (range.isEmptySet())
    return anything(width);
  KnownBits bits = facts.bits.unionWith(range.toKnownBits());
  return bits.hasConflict() ? anything(width) : Facts{bits, range};
}

Facts ofBinary(Operation *op, const Facts &a, const Facts &b) {
  const KnownBits &x = a.bits, &y = b.bits;
  const ConstantRange &r = a.range, &s = b.range;
  return llvm::TypeSwitch<Operation *, Facts>(op)
      .Case([&](arith::AddIOp) { return Facts{KnownBits::add(x, y), r.add(s)}; })
      .Case([&](arith::SubIOp) { return Facts{KnownBits::sub(x, y), r.sub(s)}; })
      .Case([&](arith::MulIOp) { return Facts{KnownBits::mul(x, y), r.multiply(s)}; })
      .Case([&](arith::DivUIOp) { return fromRange(r.udiv(s)); })
      .Case([&](arith::DivSIOp) { return fromRange(r.sdiv(s)); })
      .Case([&](arith::RemUIOp) { return fromRange(r.urem(s)); })
      .Case([&](arith::RemSIOp) { return fromRange(r.srem(s)); })
      .Case([&](arith::AndIOp) { return Facts{x & y, r.binaryAnd(s)}; })
      .Case([&](arith::OrIOp) { return Facts{x | y, r.binaryOr(s)}; })
      .Case([&](arith::XOrIOp) { return Facts{x ^ y, r.binaryXor(s)}; })
      .Case([&](arith::ShLIOp) { return Facts{KnownBits::shl(x, y), r.shl(s)}; })
      .Case([&](arith::ShRUIOp) { return Facts{KnownBits::lshr(x, y), r.lshr(s)}; })
      .Case([&](arith::ShRSIOp) { return Facts{KnownBits::ashr(x, y), r.ashr(s)}; })
      .Case([&](arith::MinUIOp) { return Facts{KnownBits::umin(x, y), r.umin(s)}; })
      .Case([&](arith::MinSIOp) { return Facts{KnownBits::smin(x, y), r.smin(s)}; })
      .Case([&](arith::MaxUIOp) { return Facts{KnownBits::umax(x, y), r.umax(s)}; })
      .Case([&](arith::MaxSIOp) { return Facts{KnownBits::smax(x, y), r.smax(s)}; })
      .Default([&](Operation *) { return anything(r.getBitWidth()); });
}

llvm::CmpInst::Predicate toLLVM(arith::CmpIPredicate predicate) {
  using llvm::CmpInst;
  // In the order of arith's enumeration.
  constexpr CmpInst::Predicate kPredicates[] = {
      CmpInst::ICMP_EQ,  CmpInst::ICMP_NE,  CmpInst::ICMP_SLT, CmpInst::ICMP_SLE,
      CmpInst::ICMP_SGT, CmpInst::ICMP_SGE, CmpInst::ICMP_ULT, CmpInst::ICMP_ULE,
      CmpInst::ICMP_UGT, CmpInst::ICMP_UGE};
  return kPredicates[static_cast<size_t>(predicate)];
}

} // namespace

bool Facts::allows(const APInt &value) const {
  return range.contains(value) && !value.intersects(bits.Zero) && bits.One.isSubsetOf(value);
}

Interval Facts::signedInterval() const {
  return {range.getSignedMin().getSExtValue(), range.getSignedMax().getSExtValue()};
}

ValueFacts::ValueFacts(KernelOp kernel) : wide(kernel.getWide()) {}

Interval ValueFacts::symbolRange(bool wide) { return {1, (int64_t(1) << (wide ? 62 : 31)) - 1}; }

Facts ValueFacts::of(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  Facts facts = sharpened(op ? ofResult(op) : ofArgument(cast<BlockArgument>(value)));
  known.try_emplace(value, facts);
  return facts;
}

std::optional<bool> ValueFacts::decide(arith::CmpIOp compare) {
  ConstantRange left = of(compare.getLhs()).range, right = of(compare.getRhs()).range;
  llvm::CmpInst::Predicate predicate = toLLVM(compare.getPredicate());
  if (left.icmp(predicate, right))
    return true;
  if (left.icmp(llvm::CmpInst::getInversePredicate(predicate), right))
    return false;
  return std::nullopt;
}

Facts ValueFacts::below(Value limit) {
  return between({0, std::max<int64_t>(of(limit).signedInterval().high, 1) - 1});
}

Facts ValueFacts::ofArgument(BlockArgument argument) {
  if (!argument.getType().isIndex())
    return anything(elementBits(argument.getType()));
  if (isa<KernelOp>(argument.getOwner()->getParentOp()))
    return between(symbolRange(wide));
  return below(extentsOf(*argument.getParentRegion())[argument.getArgNumber()]);
}

Facts ValueFacts::ofResult(Operation *op) {
  unsigned width = elementBits(op->getResult(0).getType());
  auto ofConstants = [&](Value value) {
    std::optional<SmallVector<APInt>> entries = constantBits(value);
    if (!entries)
      return anything(width);
    Facts facts = fromRange(entries->front());
    for (const APInt &entry : *entries)
      facts = either(facts, fromRange(entry));
    return facts;
  };
  return llvm::TypeSwitch<Operation *, Facts>(op)
      .Case([&](arith::ConstantOp constant) { return ofConstants(constant); })
      .Case([&](LookupOp lookup) { return ofConstants(lookup.getTable()); })
      .Case([&](CheckIndexOp check) { return below(check.getSize()); })
      .Case([&](arith::SelectOp select) {
        Facts condition = of(select.getCondition());
        if (const APInt *choice = condition.range.getSingleElement())
          return of(choice->isOne() ? select.getTrueValue() : select.getFalseValue());
        return either(of(select.getTrueValue()), of(select.getFalseValue()));
      })
      .Case([&](arith::CmpIOp compare) {
        std::optional<bool> outcome = decide(compare);
        return outcome ? fromRange(APInt(1, *outcome)) : anything(1);
      })
      .Case<arith::ExtSIOp, arith::IndexCastOp>([&](auto cast) {
        Facts source = of(cast.getIn());
        return Facts{source.bits.sextOrTrunc(width), source.range.sextOrTrunc(width)};
      })
      .Case<arith::ExtUIOp, arith::TruncIOp>([&](auto cast) {
        Facts source = of(cast.getIn());
        return Facts{source.bits.zextOrTrunc(width), source.range.zextOrTrunc(width)};
      })
      .Default([&](Operation *) {
        if (!isa<arith::ArithDialect>(op->getDialect()) || op->getNumOperands() != 2 ||
            !op->getOperand(0).getType().isIntOrIndex())
          return anything(width);
        Facts left = of(op->getOperand(0));
        return ofBinary(op, left, of(op->getOperand(1)));
      });
}

} // namespace fly
