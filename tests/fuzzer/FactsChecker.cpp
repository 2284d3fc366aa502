// Runs a kernel's body on random indices and data, and holds every integer that it computes against
// what ValueFacts claims of it.
#include "Analysis/Evaluate.h"
#include "Analysis/ValueFacts.h"
#include "Dialect/Builder.h"
#include "Driver/Compilation.h"
#include "Support/Error.h"

#include <random>

namespace fly {
namespace {

constexpr int kTrials = 48;

class FactsChecker {
public:
  FactsChecker(KernelOp kernel, uint64_t seed) : kernel(kernel), facts(kernel), random(seed) {}

  void run() {
    for (int trial = 0; trial < kTrials; ++trial) {
      for (Value argument : kernel.getBody()->getArguments())
        values[argument] = argument.getType().isIndex() ? APInt(64, 1 + random() % 99) : draw(64);
      runBlock(*kernel.getBody());
    }
  }

private:
  APInt draw(unsigned width) {
    const APInt edges[] = {APInt::getZero(width), APInt::getAllOnes(width),
                           APInt::getSignedMinValue(width), APInt::getSignedMaxValue(width)};
    uint64_t choice = random() % 8;
    return choice < 4 ? edges[choice] : APInt(64, random()).trunc(width);
  }

  void define(Value value, const APInt &bits) {
    values[value] = bits;
    if (value.getType().isIntOrIndex() && !facts.of(value).allows(bits))
      fail("{0} came out as {1}, which its facts rule out", value, bits.getZExtValue());
  }

  void runBlock(Block &block) {
    for (Operation &op : block) {
      auto in = llvm::map_to_vector(op.getOperands(), [&](Value v) { return values.lookup(v); });
      if (op.getNumRegions() == 1 && std::ranges::all_of(in, &APInt::isStrictlyPositive)) {
        for (auto [index, extent] : llvm::zip_equal(op.getRegion(0).getArguments(), in))
          define(index, random() % 4 == 0 ? extent - 1 : draw(64).urem(extent));
        runBlock(op.getRegion(0).front());
      }
      if (op.getNumResults() == 1 && !isa<VectorType>(op.getResult(0).getType()))
        define(op.getResult(0), resultOf(&op, in));
    }
  }

  APInt resultOf(Operation *op, ArrayRef<APInt> in) {
    if (isArithmetic(op))
      return evaluate(op, in);
    if (isa<arith::ConstantOp>(op))
      return constantBits(op->getResult(0))->front();
    if (auto lookup = dyn_cast<LookupOp>(op)) {
      SmallVector<APInt> table = *constantBits(lookup.getTable());
      if (in[1].uge(table.size()))
        fail("{0} looks past its table", lookup.getResult());
      return table[in[1].getZExtValue()];
    }
    if (isa<CheckIndexOp>(op))
      return in[0].ult(in[1]) ? in[0] : APInt(64, 0);
    if (isa<CheckDivisorOp>(op))
      return in[0].isZero() ? in[0] + 1 : in[0];
    return draw(elementBits(op->getResult(0).getType()));
  }

  KernelOp kernel;
  ValueFacts facts;
  std::mt19937_64 random;
  DenseMap<Value, APInt> values;
};

} // namespace
} // namespace fly

/// Gives "" or the first contradiction.
extern "C" __attribute__((visibility("default"))) const char *flyCheckFacts(const char *text) {
  thread_local std::string outcome;
  outcome.clear();
  try {
    fly::Compilation compilation;
    auto module = compilation.parse(text);
    fly::FactsChecker(*module->getOps<fly::KernelOp>().begin(), std::strlen(text)).run();
  } catch (const std::exception &error) {
    outcome = error.what();
  }
  return outcome.c_str();
}
