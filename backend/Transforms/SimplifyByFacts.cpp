#include "Analysis/ValueFacts.h"
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

class Simplifier {
public:
  Simplifier(Operation *op, ValueFacts &facts) : op(op), b(op), facts(facts) {}

  /// A simpler value that equals the op's result, or null.
  Value run() {
    Value result = op->getResult(0);
    if (result.getType().isIntOrIndex()) {
      Facts known = facts.of(result);
      if (const APInt *only = known.range.getSingleElement())
        return b.constant(result.getType(), *only);
    }
    return llvm::TypeSwitch<Operation *, Value>(op)
        .Case([&](arith::SelectOp) { return chosen(); })
        .Case([&](arith::AndIOp) { return unmasked(); })
        .Case([&](arith::MinUIOp) { return extreme(llvm::CmpInst::ICMP_ULE); })
        .Case([&](arith::MinSIOp) { return extreme(llvm::CmpInst::ICMP_SLE); })
        .Case([&](arith::MaxUIOp) { return extreme(llvm::CmpInst::ICMP_UGE); })
        .Case([&](arith::MaxSIOp) { return extreme(llvm::CmpInst::ICMP_SGE); })
        .Case([&](arith::DivSIOp) { return asUnsigned<arith::DivUIOp>(); })
        .Case([&](arith::RemSIOp) { return asUnsigned<arith::RemUIOp>(); })
        .Case([&](arith::ExtFOp extend) { return unrounded(extend); })
        .Case([&](CheckIndexOp) { return uncheckedIndex(); })
        .Case([&](CheckDivisorOp) { return uncheckedDivisor(); })
        .Default([](Operation *) { return Value(); });
  }

private:
  Facts operand(unsigned position) { return facts.of(op->getOperand(position)); }

  Value chosen() {
    Facts condition = operand(0);
    const APInt *known = condition.range.getSingleElement();
    return known ? op->getOperand(known->isOne() ? 1 : 2) : Value();
  }

  Value unmasked() {
    return (operand(0).bits.Zero | operand(1).bits.One).isAllOnes() ? op->getOperand(0) : Value();
  }

  Value extreme(llvm::CmpInst::Predicate wins) {
    for (unsigned position : {0, 1})
      if (operand(position).range.icmp(wins, operand(1 - position).range))
        return op->getOperand(position);
    return {};
  }

  template <typename Unsigned>
  Value asUnsigned() {
    if (!operand(0).bits.isNonNegative() || !operand(1).bits.isNonNegative())
      return {};
    return b.binary<Unsigned>(op->getOperand(0), op->getOperand(1));
  }

  /// A small integer survives a narrower float.
  Value unrounded(arith::ExtFOp extend) {
    auto round = extend.getIn().getDefiningOp<arith::TruncFOp>();
    Operation *source = round ? round.getIn().getDefiningOp() : nullptr;
    if (!isa_and_present<arith::SIToFPOp, arith::UIToFPOp>(source) ||
        round.getIn().getType() != extend.getType())
      return {};
    int64_t limit = int64_t(1) << cast<FloatType>(round.getType()).getFPMantissaWidth();
    int64_t lowest = isa<arith::SIToFPOp>(source) ? -limit : 0;
    return facts.of(source->getOperand(0)).signedInterval().within(lowest, limit) ? round.getIn()
                                                                                  : Value();
  }

  Value uncheckedIndex() {
    if (!operand(0).signedInterval().within(0, operand(1).signedInterval().low - 1))
      return {};
    return b.createOrFold<arith::IndexCastOp>(b.getIndexType(), op->getOperand(0));
  }

  Value uncheckedDivisor() {
    Facts divisor = operand(0);
    return divisor.allows(APInt::getZero(divisor.bits.getBitWidth())) ? Value() : op->getOperand(0);
  }

  Operation *op;
  Builder b;
  ValueFacts &facts;
};

} // namespace

void simplifyByFacts(KernelOp kernel) {
  ValueFacts facts(kernel);
  kernel.walk([&](Operation *op) {
    if (op->getNumResults() != 1 || isa<arith::ConstantOp>(op))
      return;
    if (Value simpler = Simplifier(op, facts).run())
      op->getResult(0).replaceAllUsesWith(simpler);
  });
  cleanUp(kernel);
}

} // namespace fly
