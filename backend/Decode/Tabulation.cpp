#include "Decode/Tabulation.h"

#include "Analysis/Evaluate.h"

namespace fly {
namespace {

/// Bounds the work for each value, which keeps compile time linear.
constexpr size_t kMaxConeOps = 256;

// Costs count byte-wide operations on one lane. A GPU works on four bytes at the least.
constexpr unsigned kGpuWordBytes = 4;
constexpr unsigned kMemoryLookupCost = 24;

double asNumber(const APInt &bits, Type type) {
  if (auto real = dyn_cast<FloatType>(type))
    return APFloat(real.getFloatSemantics(), bits).convertToDouble();
  return static_cast<double>(bits.getSExtValue());
}

/// What `value` is when `source` takes each of `cases`.
std::optional<PerLane<APInt>> evaluateFor(LaneAnalysis &analysis, Value value, Value source,
                                          const PerLane<APInt> &cases) {
  LaneAnalysis each(analysis.context, cases.size(), &analysis, [&](Value other) {
    const LaneInfo &info = analysis.of(other);
    return (info.constant && info.uniform) || isa<VectorType>(other.getType());
  });
  each.bindConstant(source, cases);
  return each.of(value).constant;
}

PerLane<APInt> everyByte() {
  return PerLane<APInt>::build(kMaxEntries, [](size_t code) { return APInt(8, code); });
}

} // namespace

std::optional<SmallVector<double>> valuesByByte(LaneAnalysis &analysis, Value value, Value byte) {
  std::optional<PerLane<APInt>> results = evaluateFor(analysis, value, byte, everyByte());
  if (!results)
    return std::nullopt;
  return llvm::map_to_vector(llvm::seq(kMaxEntries), [&](size_t code) {
    return asNumber((*results)[code], value.getType());
  });
}

APFloat roundedTo(FloatType type, double number) {
  APFloat value(number);
  bool inexact = false;
  value.convert(type.getFloatSemantics(), APFloat::rmNearestTiesToEven, &inexact);
  return value;
}

int64_t bitsOf(double number, FloatType type) {
  return static_cast<int64_t>(roundedTo(type, number).bitcastToAPInt().getZExtValue());
}

bool isValueOf(FloatType type, double number) {
  return std::isnan(number) || roundedTo(type, number).convertToDouble() == number;
}

Tabulator::Node Tabulator::nodeOf(Value value) {
  if (auto found = nodes.find(value); found != nodes.end())
    return found->second;
  const LaneInfo &info = analysis.of(value);
  Operation *op = value.getDefiningOp();
  Node node;
  // A check may fault on a code that never occurs, so it ends the search too.
  bool isLeaf = !op || info.constant || info.index || analysis.isInherited(value) ||
                !(isArithmetic(op) || isa<LoadOp, LookupOp>(op));
  if (info.alias) {
    node.dominator = info.alias;
  } else if (!isLeaf) {
    SmallVector<Value, 3> varying = llvm::filter_to_vector<3>(
        op->getOperands(), [&](Value operand) { return !analysis.of(operand).uniform; });
    node.dominator = varying.empty() ? Value() : varying.front();
    for (Value operand : varying)
      node.dominator = commonDominator(node.dominator, operand);
  }
  if (node.dominator) {
    Node above = nodeOf(node.dominator);
    node.depth = above.depth + 1;
    node.narrowest = above.narrowest;
    if (isSmallCode(node.dominator)) {
      auto size = [&](Value code) {
        llvm::ConstantRange range = rangeOf(code);
        return range.isFullSet() ? uint64_t(1) << range.getBitWidth()
                                 : (range.getUpper() - range.getLower()).getZExtValue();
      };
      if (!node.narrowest || size(node.dominator) < size(node.narrowest))
        node.narrowest = node.dominator;
    }
  }
  return nodes[value] = node;
}

Value Tabulator::commonDominator(Value a, Value b) {
  for (size_t steps = 0; a && b && steps < kMaxConeOps; ++steps) {
    if (a == b)
      return a;
    if (nodeOf(a).depth < nodeOf(b).depth)
      std::swap(a, b);
    a = nodeOf(a).dominator;
  }
  return {};
}

llvm::ConstantRange Tabulator::rangeOf(Value code) {
  llvm::ConstantRange range = analysis.context.facts.of(code).range;
  std::optional<FieldLayout> layout = analysis.fieldsOf(code);
  unsigned width = range.getBitWidth();
  if (!layout || layout->usedBits() >= width)
    return range;
  return range.intersectWith({APInt(width, 0), APInt::getOneBitSet(width, layout->usedBits())});
}

bool Tabulator::isSmallCode(Value value) {
  return value.getType().isInteger() && !analysis.of(value).index &&
         !rangeOf(value).isSizeLargerThan(kMaxEntries);
}

unsigned Tabulator::costOf(Operation *op) const {
  if (isa<LoadOp, LookupOp>(op))
    return kMemoryLookupCost;
  if (isa<arith::BitcastOp, arith::IndexCastOp>(op) ||
      (machine.isGpu() && isa<arith::ExtUIOp, arith::TruncIOp>(op)))
    return 0;
  unsigned bits =
      std::max(elementBits(op->getResult(0).getType()), elementBits(op->getOperand(0).getType()));
  unsigned bytes = std::max(bits / 8, machine.isGpu() ? kGpuWordBytes : 1);
  if (isa<arith::DivUIOp, arith::DivSIOp, arith::RemUIOp, arith::RemSIOp, arith::DivFOp>(op))
    return 8 * bytes;
  return isa<arith::TruncFOp, arith::SIToFPOp, arith::UIToFPOp>(op) ? 3 * bytes : bytes;
}

std::optional<Tabulator::Cone> Tabulator::coneBetween(Value code, Value value) {
  Cone cone;
  llvm::SmallDenseSet<Value, 32> seen = {code};
  SmallVector<Value> pending = {value};
  while (!pending.empty()) {
    Value next = pending.pop_back_val();
    if (!seen.insert(next).second)
      continue;
    if (seen.size() > kMaxConeOps)
      return std::nullopt;
    const LaneInfo &info = analysis.of(next);
    if (info.uniform) {
      if (!info.constant && !isa<VectorType>(next.getType()))
        cone.shared.push_back(next);
    } else if (info.alias) {
      pending.push_back(info.alias);
    } else {
      cone.cost += costOf(next.getDefiningOp());
      if (isa<FloatType>(next.getType()))
        cone.floats.push_back(next);
      llvm::append_range(pending, next.getDefiningOp()->getOperands());
    }
  }
  return cone;
}

Value Tabulator::soleByteBehind(ArrayRef<Value> shared) {
  Value byte;
  llvm::SmallDenseSet<Value, 32> seen;
  SmallVector<Value> pending(shared);
  while (!pending.empty()) {
    Value next = pending.pop_back_val();
    const LaneInfo &info = analysis.of(next);
    if (!seen.insert(next).second || (info.constant && info.uniform) ||
        isa<VectorType>(next.getType()))
      continue;
    Operation *op = next.getDefiningOp();
    if (!op || !info.uniform || seen.size() > kMaxConeOps)
      return {};
    if (info.alias)
      pending.push_back(info.alias);
    else if (isArithmetic(op) || isa<LookupOp>(op))
      llvm::append_range(pending, op->getOperands());
    else if (byte || !isa<LoadOp>(op) || !next.getType().isInteger(8))
      return {};
    else
      byte = next;
  }
  return byte;
}

std::optional<TablePlan> Tabulator::plan(Value value) {
  Value code = nodeOf(value).narrowest;
  unsigned valueBytes = elementBits(value.getType()) / 8;
  if (!code || elementBits(code.getType()) == 1 || valueBytes == 0 || value.getType().isIndex())
    return std::nullopt;
  std::optional<Cone> cone = coneBetween(code, value);
  std::optional<TablePlan> result = cone ? entriesOf(code) : std::nullopt;
  if (!result)
    return std::nullopt;
  if (isConverted(value))
    return result;
  if (llvm::any_of(cone->floats, [&](Value inner) { return isConverted(inner); }))
    return std::nullopt;
  unsigned length = result->length;
  bool inRegisters = length <= machine.registerTableEntries;
  unsigned cost = kMemoryLookupCost;
  if (inRegisters) {
    // Each permute after the first needs a choice too, and on a GPU the first needs its selector.
    unsigned steps = 2 * llvm::divideCeil(length, machine.permuteEntries);
    cost = std::min(cost, valueBytes * (machine.isGpu() ? steps : steps - 1));
  }
  if (inRegisters && machine.permutesOnlyBytes && valueBytes >= 4) {
    // That pays only for a table that never changes, in place of more than a conversion.
    if (!llvm::all_of(cone->shared, llvm::IsaPred<BlockArgument>) || cone->cost < kMemoryLookupCost)
      return std::nullopt;
  }
  Value rowCode;
  if (inRegisters && kMaxEntries * length * valueBytes <= machine.tableSetBytes)
    rowCode = soleByteBehind(cone->shared);
  if (!cone->shared.empty() && !rowCode) {
    if (!inRegisters || length > analysis.lanes)
      return std::nullopt;
    cost += cone->cost * length / analysis.lanes;
  }
  if (cost >= cone->cost && !(cone->shared.empty() && isa<LookupOp>(value.getDefiningOp())))
    return std::nullopt;

  result->rowCode = rowCode;
  return result;
}

bool Tabulator::isConverted(Value value) {
  if (machine.conversions.size() <= 1 || !(value.getType().isF32() || value.getType().isBF16()))
    return false;
  std::optional<SmallVector<double>> values =
      constantTable(value) ? possibleValues(value) : std::nullopt;
  return values && findFloatConversion(machine.conversions, *values);
}

std::optional<TablePlan> Tabulator::planAcrossWave(Value value) {
  auto isKernelArgument = [](Value each) {
    return isa<BlockArgument>(each) && isa<KernelOp>(each.getParentBlock()->getParentOp());
  };
  Value code = machine.looksUpAcrossWave ? codeOf(value) : Value();
  std::optional<Cone> cone = code ? coneBetween(code, value) : std::nullopt;
  if (!cone || !llvm::all_of(cone->shared, isKernelArgument) || elementBits(code.getType()) == 1)
    return std::nullopt;
  std::optional<TablePlan> result = entriesOf(code);
  return result && result->length <= machine.waveSize ? result : std::nullopt;
}

std::optional<TablePlan> Tabulator::entriesOf(Value code) {
  llvm::ConstantRange range = rangeOf(code);
  if (range.isEmptySet())
    return std::nullopt;
  APInt first = range.isFullSet() ? APInt::getZero(range.getBitWidth()) : range.getLower();
  APInt last =
      range.isFullSet() ? APInt::getAllOnes(range.getBitWidth()) : range.getUpper() - first - 1;
  unsigned length = std::max<unsigned>(2, llvm::PowerOf2Ceil(last.getZExtValue() + 1));
  Facts facts = analysis.context.facts.of(code);
  SmallVector<APInt, 1> entries;
  for (unsigned position = 0; position < length; ++position)
    entries.push_back(first + position);
  auto occurs = [&](const APInt &entry) { return range.contains(entry) && facts.allows(entry); };
  const APInt *someCode = llvm::find_if(entries, occurs);
  if (someCode == entries.end())
    return std::nullopt;
  std::ranges::replace_if(entries, std::not_fn(occurs), APInt(*someCode));
  return TablePlan{code, first, PerLane<APInt>(entries), length, Value()};
}

std::optional<CodeTable> Tabulator::constantTable(Value value) {
  if (analysis.of(value).uniform)
    return std::nullopt;
  // Bits that lie in memory are the cheapest code, even if a later value has fewer cases.
  Value code = isSmallCode(value) && analysis.fieldsOf(value) ? value : codeOf(value);
  if (!code && isSmallCode(value))
    code = value;
  std::optional<Cone> cone = code ? coneBetween(code, value) : std::nullopt;
  if (!cone || !cone->shared.empty() || elementBits(code.getType()) == 1)
    return std::nullopt;
  std::optional<TablePlan> codes = entriesOf(code);
  auto results = codes ? evaluateFor(analysis, value, code, codes->entries) : std::nullopt;
  if (!results)
    return std::nullopt;
  CodeTable table = {code, codes->first, {}};
  for (unsigned entry = 0; entry < codes->length; ++entry)
    table.values.push_back(codes->entries[entry] == codes->first + entry
                               ? std::optional(asNumber((*results)[entry], value.getType()))
                               : std::nullopt);
  return table;
}

std::optional<SmallVector<double>> Tabulator::possibleValues(Value value) {
  SmallVector<double> values;
  if (std::optional<CodeTable> table = constantTable(value)) {
    for (std::optional<double> entry : table->values)
      if (entry)
        values.push_back(*entry);
    return values;
  }
  std::optional<PerLane<APInt>> results = analysis.of(value).constant;
  if (Value byte = results ? Value() : soleByteBehind(value))
    results = evaluateFor(analysis, value, byte, everyByte());
  if (!results)
    return std::nullopt;
  for (const APInt &bits : results->all()) {
    // Cut short, a signalling NaN may be an infinity.
    if (APFloat(cast<FloatType>(value.getType()).getFloatSemantics(), bits).isSignaling())
      return std::nullopt;
    values.push_back(asNumber(bits, value.getType()));
  }
  return values;
}

bool Tabulator::isExact(Value value, FloatType type) {
  value = analysis.unaliased(value);
  if (auto extend = value.getDefiningOp<arith::ExtFOp>())
    value = extend.getIn();
  if (value.getType() == type)
    return true;
  if (auto convert = value.getDefiningOp<arith::SIToFPOp>()) {
    Interval range = analysis.context.facts.of(convert.getIn()).signedInterval();
    int64_t limit = int64_t(1) << type.getFPMantissaWidth();
    if (range.low >= -limit && range.high <= limit)
      return true;
  }
  auto multiply = value.getDefiningOp<arith::MulFOp>();
  std::optional<SmallVector<double>> left = possibleValues(value), right = {{1}};
  if (!left && multiply) {
    left = possibleValues(multiply.getLhs());
    right = possibleValues(multiply.getRhs());
  }
  if (!left || !right)
    return false;
  return llvm::all_of(*left, [&](double first) {
    return llvm::all_of(*right, [&](double second) {
      return isValueOf(
          type, roundedTo(cast<FloatType>(value.getType()), first * second).convertToDouble());
    });
  });
}

SmallVector<APInt> tabulateRows(LaneAnalysis &analysis, const TablePlan &plan, Value value) {
  LaneAnalysis common(analysis.context, plan.length, &analysis,
                      [&](Value each) { return analysis.of(each).uniform; });
  common.bindConstant(plan.code, plan.entries);
  SmallVector<APInt> rows;
  for (uint64_t code = 0; code < kMaxEntries; ++code) {
    LaneAnalysis row(analysis.context, plan.length, &common, [&](Value each) {
      return common.of(each).constant || isa<VectorType>(each.getType());
    });
    row.bindConstant(plan.rowCode, PerLane<APInt>({APInt(8, code)}));
    for (unsigned entry = 0; entry < plan.length; ++entry)
      rows.push_back((*row.of(value).constant)[entry]);
  }
  return rows;
}

} // namespace fly
