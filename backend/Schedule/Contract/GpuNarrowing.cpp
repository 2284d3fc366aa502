#include "Schedule/Contract/GpuNarrowing.h"

namespace fly {
namespace {

/// What an instruction takes. With no row, each lane multiplies four bytes by itself.
struct NarrowOption {
  Type weights, activations;
  const MatrixInstruction *row = nullptr;
};

SmallVector<NarrowOption> optionsFor(Product &product) {
  const Machine &machine = product.kernel.machine;
  MLIRContext *context = product.op.getContext();
  SmallVector<NarrowOption> options;
  for (const MatrixInstruction &row : allMatrixInstructions())
    if (machine.has(row) && elementBits(row.weights(context)) <= 8 &&
        !(row.hasShortSums && product.operandType().isF32()))
      options.push_back({row.weights(context), row.activations(context), &row});
  // Lanes are slower than a matrix unit for 16-bit floats.
  Type operands = product.operandType();
  if (product.isExact() ||
      (machine.dotBytes != 0 && machine.matrixInstructions(operands, operands).empty())) {
    Type bytes[] = {IntegerType::get(context, 8),
                    IntegerType::get(context, 8, IntegerType::Unsigned)};
    for (Type activations : bytes)
      for (Type weights : bytes)
        options.push_back({weights, activations});
  }
  return options;
}

/// Remembers what each operand is in each type.
class Operands {
public:
  explicit Operands(Product &product) : product(product), finders(product.findFactors(probes)) {}

  std::optional<Narrowing> as(const NarrowOption &option) {
    std::optional<NarrowFactor> activation = factorAs(0, option.activations);
    if (!activation)
      return std::nullopt;
    Narrowing narrowing = {
        {*activation, option.activations}, {}, option.row && option.row->isScaled};
    for (size_t operand = 1; operand < finders.size(); ++operand) {
      std::optional<NarrowFactor> weight = factorAs(operand, option.weights);
      if (!weight)
        return std::nullopt;
      narrowing.weights.emplace_back(*weight, option.weights);
    }
    return narrowing;
  }

private:
  std::optional<NarrowFactor> factorAs(size_t operand, Type element) {
    auto real = dyn_cast<FloatType>(element);
    auto [entry, isNew] = known.try_emplace({operand, real});
    if (isNew && (!real || !product.isExact()))
      entry->second = real ? finders[operand].asFloats(real) : finders[operand].asIntegers();
    const std::optional<NarrowFactor> &factor = entry->second;
    if (!factor || factor->offset)
      return std::nullopt;
    Interval range = factor->range();
    range = {range.low - factor->zeroRange.high, range.high - factor->zeroRange.low};
    bool fits =
        real || (element.isUnsignedInteger() ? range.within(0, 255) : range.within(-128, 127));
    return fits ? factor : std::nullopt;
  }

  Product &product;
  std::deque<DecodeEmitter> probes;
  std::vector<FactorFinder> finders;
  DenseMap<std::pair<size_t, Type>, std::optional<NarrowFactor>> known;
};

/// Whether each `count` terms of some neighbouring tiles share a value.
bool isSharedBy(Product &product, Region &prologue, Value value, const TermPlan &plan,
                int64_t tiles, int64_t count) {
  IndexExpr first = product.anyBelow(IndexExpr(plan.tiles()).ceilDiv(tiles)) * tiles;
  if (Product::sharesValues(prologue, value))
    return true;
  return llvm::all_of(llvm::seq(plan.tileSize() / count), [&](int64_t run) {
    SmallVector<IndexExpr> terms;
    for (int64_t tile = 0; tile < tiles; ++tile)
      for (int64_t term = run * count; term < (run + 1) * count; ++term)
        terms.push_back(plan.termsAt(first + tile, term, 1)[0]);
    std::optional<LaneIndex> lanes = LaneIndex::of(terms);
    return lanes && product.sharesValues(prologue, value, *lanes);
  });
}

bool suits(Product &product, const Narrowing &narrowing, const NarrowOption &option,
           const TermPlan &plan) {
  MatrixUnit unit = option.row ? option.row->unit : MatrixUnit{.slots = 1};
  // Four steps have a byte each in a word of scales.
  if (plan.tileSize() % unit.depth != 0 ||
      (narrowing.isScaled &&
       (plan.lanes() != unit.depth || plan.tileSize() > 4 * int64_t(unit.depth))))
    return false;
  auto isScaledByInstruction = [&](const NarrowFactor &factor, Region &prologue) {
    return isSharedBy(product, prologue, factor.exponent, plan, 1, unit.depth);
  };
  const NarrowFactor &activation = narrowing.activation.factor;
  if (activation.exponent ? !isScaledByInstruction(activation, product.op.getLhs())
                          : activation.scale && !matchPattern(activation.scale, m_Constant()))
    return false;
  return llvm::all_of(narrowing.weights, [&](const NarrowWords &weight) {
    return weight.factor.exponent ? isScaledByInstruction(weight.factor, product.op.getRhs())
                                  : isSharedBy(product, product.op.getRhs(), weight.factor.scale,
                                               plan, unit.slots, plan.tileSize());
  });
}

/// Leaves each operand an exponent only if the instruction takes it, and then no other scale than
/// its unit.
void settleScales(Narrowing &narrowing) {
  auto settle = [&](NarrowFactor &factor) {
    if (!narrowing.isScaled || !factor.exponent) {
      factor.exponent = {};
      return;
    }
    Builder b(factor.end);
    factor.scale = factor.unit == 1 ? Value() : b.real(b.getF32Type(), factor.unit);
  };
  settle(narrowing.activation.factor);
  for (NarrowWords &weight : narrowing.weights)
    settle(weight.factor);
}

bool promotesByTurn(Product &product, const Narrowing &narrowing, const NarrowOption &option) {
  constexpr int64_t kLongestExactSum = (int64_t(1) << 31) / (255 * 255);
  if (product.isExact())
    return false;
  return (option.row && option.row->hasShortSums) ||
         product.depth > (narrowing.sumType().isInteger()
                              ? kLongestExactSum
                              : 16 * longestChain(product.operandType())) ||
         llvm::any_of(narrowing.weights, [&](const NarrowWords &weight) {
           return !Product::sharesValues(product.op.getRhs(), weight.factor.scale);
         });
}

} // namespace

void narrowForGpu(Product &product, TermPlans &plans) {
  if (plans.empty() || (!product.op.getNarrow() && !product.isExact()))
    return;
  Operands operands(product);
  for (const NarrowOption &option : optionsFor(product)) {
    std::optional<Narrowing> narrowing = operands.as(option);
    if (!narrowing)
      continue;
    settleScales(*narrowing);
    TermPlans suited = plans;
    // Codes of four bits on both sides leave room for a longer tile.
    if (elementBits(option.weights) == 4 && elementBits(option.activations) == 4)
      if (std::optional<TermPlan> longer = product.planTerms(128))
        suited.try_emplace(longer->tileSize(), *longer);
    std::erase_if(
        suited, [&](const auto &each) { return !suits(product, *narrowing, option, each.second); });
    if (suited.empty())
      continue;
    narrowing->promotesByTurn = promotesByTurn(product, *narrowing, option);
    narrowing->needsLanes = !option.row;
    product.narrowing = std::move(narrowing);
    plans = std::move(suited);
    return;
  }
  if (product.isExact())
    plans.clear();
}

} // namespace fly
