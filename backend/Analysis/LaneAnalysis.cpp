#include "Analysis/LaneAnalysis.h"

#include "Analysis/Evaluate.h"
#include "Dialect/Builder.h"

#include "mlir/Transforms/RegionUtils.h"

namespace fly {
namespace {

/// Larger numbers are data, not indices. Leaving them out keeps index arithmetic from overflowing.
constexpr int64_t kLargestIndex = int64_t(1) << 44;

/// Keeps `constant` and `index` in step.
void reconcile(LaneInfo &info, Type type) {
  unsigned width = elementBits(type);
  if (info.index && info.index->base == 0 && !info.constant) {
    const PerLane<int64_t> &offsets = info.index->offsets;
    info.constant = PerLane<APInt>::build(
        offsets.size(), [&](size_t lane) { return APInt(64, offsets[lane]).trunc(width); });
  } else if (info.constant && !info.index && type.isIntOrIndex() && width > 1) {
    auto offsets = PerLane<int64_t>::build(
        info.constant->size(), [&](size_t lane) { return (*info.constant)[lane].getSExtValue(); });
    LaneIndex index = {0, offsets};
    if (type.isIndex() || index.range().within(-kLargestIndex, kLargestIndex))
      info.index = index;
  }
  if (info.constant)
    info.uniform = info.constant->isUniform();
  else if (info.index)
    info.uniform = info.index->offsets.isUniform();
}

} // namespace

LaneContext::LaneContext(KernelOp kernel)
    : facts(kernel), nextVariable(std::ssize(kernel.getSizeSymbols())) {}

LaneAnalysis::LaneAnalysis(LaneContext &context, unsigned lanes, LaneAnalysis *parent,
                           std::function<bool(Value)> inherits)
    : context(context), lanes(lanes), parent(parent), inherits(std::move(inherits)) {}

LaneAnalysis::LaneAnalysis(LaneContext &context, unsigned lanes, LaneAnalysis *parent,
                           Region &region, ArrayRef<LaneIndex> arguments)
    : LaneAnalysis(context, lanes, parent,
                   [&region](Value value) { return !region.isAncestor(value.getParentRegion()); }) {
  for (auto [index, argument] : llvm::zip_first(arguments, region.getArguments()))
    remember(argument, {.index = index});
}

void LaneAnalysis::bindConstant(Value value, const PerLane<APInt> &constant) {
  remember(value, {.constant = constant});
}

const LaneInfo &LaneAnalysis::remember(Value value, LaneInfo info) {
  Type type = value.getType();
  if (!isa<BufferType, VectorType>(type))
    reconcile(info, type);
  if (info.uniform && !info.index && !info.constant && type.isIntOrIndex() &&
      elementBits(type) > 1) {
    int64_t id = context.newVariable();
    opaqueValues[id] = value;
    IndexExpr name = IndexExpr::variable(id, context.facts.of(value).signedInterval());
    info.index = LaneIndex::of(name);
    info.opaque = true;
  }
  return *(known[value] = &storage.emplace_back(std::move(info)));
}

const LaneInfo &LaneAnalysis::of(Value value) {
  if (const LaneInfo *info = known.lookup(value))
    return *info;
  if (isInherited(value))
    return parent->of(value);
  return remember(value, analyze(value));
}

LaneInfo LaneAnalysis::analyze(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    // Each lane has its own accumulators.
    if (!value.getType().isIndex())
      return {.uniform = lanes == 1 || !isa<ContractOp>(argument.getOwner()->getParentOp())};
    auto kernel = cast<KernelOp>(argument.getOwner()->getParentOp());
    SmallVector<Value> symbols = kernel.getSizeSymbols();
    return {.index = LaneIndex::of(IndexExpr::variable(llvm::find(symbols, value) - symbols.begin(),
                                                       ValueFacts::symbolRange(kernel.getWide())))};
  }
  Operation *op = value.getDefiningOp();
  if (isa<arith::ConstantOp>(op)) {
    if (isa<VectorType>(value.getType()))
      return {.uniform = true};
    return {.constant = PerLane<APInt>({constantBits(value)->front()})};
  }
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return {.uniform = isUniformReduction(reduce)};
  if (auto select = dyn_cast<arith::SelectOp>(op)) {
    const LaneInfo &condition = of(select.getCondition());
    if (condition.constant && condition.uniform) {
      Value chosen =
          (*condition.constant)[0].isOne() ? select.getTrueValue() : select.getFalseValue();
      LaneInfo info = of(chosen);
      info.alias = chosen;
      return info;
    }
  }
  return analyzeOp(op);
}

bool LaneAnalysis::isUniformReduction(ReduceOp reduce) {
  bool uniform = true;
  if (lanes > 1)
    visitUsedValuesDefinedAbove(reduce->getRegions(),
                                [&](OpOperand *use) { uniform &= of(use->get()).uniform; });
  return uniform;
}

LaneInfo LaneAnalysis::analyzeOp(Operation *op) {
  SmallVector<const LaneInfo *, 3> operands;
  for (Value operand : op->getOperands())
    operands.push_back(&of(operand));

  LaneInfo info;
  info.uniform = llvm::all_of(operands, [](const LaneInfo *each) { return each->uniform; });
  info.constant = fold(op, operands);
  if (info.constant)
    return info;
  if (auto compare = dyn_cast<arith::CmpIOp>(op)) {
    compareIndices(compare, operands, info);
    return info;
  }
  // Data is followed bit by bit. It turns into an index only where it is cast to one.
  bool isPositional = op->getResult(0).getType().isIndex() ||
                      llvm::all_of(operands, [](auto *each) { return !each->opaque; });
  if (isPositional)
    info.index = indexOf(op, operands);
  if (!info.index)
    info.bits = bitsOf(op, operands);
  return info;
}

std::optional<PerLane<APInt>> LaneAnalysis::fold(Operation *op, Operands operands) {
  if (auto lookup = dyn_cast<LookupOp>(op); lookup && operands[1]->constant) {
    SmallVector<APInt> table = *constantBits(lookup.getTable());
    const PerLane<APInt> &codes = *operands[1]->constant;
    return PerLane<APInt>::build(codes.size(), [&](size_t lane) {
      return table[codes[lane].getLimitedValue(table.size() - 1)];
    });
  }
  size_t count = 1;
  for (const LaneInfo *operand : operands) {
    if (!operand->constant)
      return std::nullopt;
    count = std::max(count, operand->constant->size());
  }
  if (isa<CheckDivisorOp>(op) && std::ranges::none_of(operands[0]->constant->all(), &APInt::isZero))
    return operands[0]->constant;
  if (!isArithmetic(op))
    return std::nullopt;
  return PerLane<APInt>::build(count, [&](size_t lane) {
    return evaluate(op, llvm::map_to_vector<3>(operands, [&](const LaneInfo *each) {
                      return (*each->constant)[lane];
                    }));
  });
}

} // namespace fly
