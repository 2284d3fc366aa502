#include "Decode/NarrowFactor.h"

namespace fly {
namespace {

constexpr size_t kMaxSteps = 12, kByteValues = 256;
/// Two roundings to 16 bits stay well inside a product's bound.
constexpr int kMostSkippedRoundings = 2;

using Entries = SmallVector<std::optional<int64_t>>;

/// The low bits of a code tell its values apart, and are often a field of memory where the code is
/// not. This orders the table by them, where that keeps evenly spaced values so.
CodeTable byLowBits(CodeTable table) {
  int64_t half = std::ssize(table.values) / 2;
  if (table.first.getSExtValue() == -half) {
    std::ranges::rotate(table.values, table.values.begin() + half);
    table.first = 0;
  }
  return table;
}

/// The largest power of two up to 1 that divides every value. None if one is not finite.
std::optional<double> unitOf(const CodeTable &table) {
  constexpr double kLeastUnit = 0x1p-40;
  double unit = 1;
  for (std::optional<double> value : table.values) {
    while (value && unit >= kLeastUnit && std::fmod(*value, unit) != 0)
      unit /= 2;
    if (unit < kLeastUnit || std::abs(value.value_or(0)) > 1 << 16)
      return std::nullopt;
  }
  return unit;
}

bool areSame(double left, double right) {
  return left == right || (std::isnan(left) && std::isnan(right));
}

/// The bits of each value over `unit`. A code that has the right value stays as it is.
std::optional<Entries> spell(const CodeTable &table, FloatType type, double unit) {
  const llvm::fltSemantics &semantics = type.getFloatSemantics();
  Entries entries;
  for (auto [code, value] : llvm::enumerate(table.values)) {
    std::optional<int64_t> &entry = entries.emplace_back();
    if (!value)
      continue;
    double wanted = *value / unit;
    if (llvm::isUIntN(type.getWidth(), code) &&
        areSame(APFloat(semantics, APInt(type.getWidth(), code)).convertToDouble(), wanted))
      entry = code;
    else if ((std::isfinite(wanted) || APFloat::semanticsHasNaN(semantics)) &&
             areSame(roundedTo(type, wanted).convertToDouble(), wanted))
      entry = bitsOf(wanted, type);
    else
      return std::nullopt;
  }
  return entries;
}

/// Whether they are their codes, but for OCP's -0 and NaNs.
bool spellsOcpAsFnuz(const Entries &entries) {
  return llvm::all_of(llvm::enumerate(entries), [](auto each) {
    int64_t code = each.index(), moved = code == 0x80 ? 0 : (code & 0x7F) == 0x7F ? 0x80 : code;
    return each.value().value_or(moved) == moved;
  });
}

} // namespace

Interval NarrowFactor::range() const {
  Interval all = {std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()};
  for (std::optional<int64_t> entry : entries)
    if (entry)
      all = {std::min(all.low, *entry), std::max(all.high, *entry)};
  return all;
}

std::optional<NarrowFactor::Ramp> NarrowFactor::ramp() const {
  auto some =
      llvm::find_if(entries, [](auto entry) { return entry.has_value(); }) - entries.begin();
  for (int64_t flip : {int64_t(0), std::ssize(entries) / 2}) {
    int64_t base = *entries[some] - (some ^ flip);
    if (llvm::all_of(llvm::enumerate(entries), [&](auto each) {
          int64_t expected = (int64_t(each.index()) ^ flip) + base;
          return each.value().value_or(expected) == expected;
        }))
      return Ramp{flip, base};
  }
  return std::nullopt;
}

Value NarrowFactor::byteLess(int64_t bias) const {
  Builder b(end);
  if (std::optional<Ramp> line = ramp()) {
    int64_t addend = (line->base - bias) & 0xFF;
    return addend == 0x80 ? b.bitXor(code, line->flip ^ addend)
                          : b.add(b.bitXor(code, line->flip), addend);
  }
  auto bytes =
      llvm::map_to_vector(entries, [&](auto entry) { return entry.value_or(bias) - bias; });
  return LookupOp::create(b, code.getType(), b.integers(code.getType(), bytes), code);
}

FactorFinder::FactorFinder(DecodeEmitter &probe, Region &prologue, Value operand, Type storage)
    : probe(probe), analysis(probe.analysis), end(prologue.front().getTerminator()) {
  if (isa<IntegerType>(storage))
    addIntegerSources(operand, !storage.isUnsignedInteger(), /*takesZero=*/false);
  else
    addSources(operand);
}

void FactorFinder::addSources(Value value) {
  while (steps.size() <= kMaxSteps && !value.getType().isF64()) {
    if (std::optional<CodeTable> table = probe.tables().constantTable(value))
      sources.push_back({byLowBits(*table), Value(), steps.size()});
    Operation *op = value.getDefiningOp();
    if (isa_and_present<arith::SIToFPOp, arith::UIToFPOp>(op))
      addIntegerSources(op->getOperand(0), isa<arith::SIToFPOp>(op), /*takesZero=*/true);
    if (!isa_and_present<arith::MulFOp, arith::DivFOp, arith::AddFOp, arith::SubFOp, arith::ExtFOp,
                         arith::TruncFOp>(op))
      return;
    auto varying = llvm::filter_to_vector(op->getOperands(),
                                          [&](Value each) { return !analysis.of(each).uniform; });
    if (varying.size() != 1 ||
        (isa<arith::SubFOp, arith::DivFOp>(op) && varying.front() != op->getOperand(0)))
      return;
    steps.push_back(op);
    value = varying.front();
  }
}

void FactorFinder::addIntegerSources(Value integer, bool isSigned, bool takesZero) {
  auto add = [&](Value value, Value zero) {
    std::optional<CodeTable> table = probe.tables().constantTable(value);
    for (std::optional<double> &entry :
         table ? table->values : MutableArrayRef<std::optional<double>>())
      if (entry && !isSigned && *entry < 0)
        *entry += std::exp2(elementBits(value.getType()));
    for (const std::optional<CodeTable> &each : {table, tableOfRange(value, isSigned)})
      if (each)
        sources.push_back({byLowBits(*each), zero, steps.size()});
  };
  // A whole number less a zero point, where the difference does not wrap.
  auto difference = isSigned && takesZero ? integer.getDefiningOp<arith::SubIOp>() : nullptr;
  if (difference && analysis.of(difference.getRhs()).uniform &&
      !analysis.of(difference.getRhs()).constant) {
    llvm::ConstantRange zeros = analysis.context.facts.of(difference.getRhs()).range;
    if (zeros.getMinSignedBits() <= 16 &&
        analysis.context.facts.of(difference.getLhs()).range.signedSubMayOverflow(zeros) ==
            llvm::ConstantRange::OverflowResult::NeverOverflows)
      add(difference.getLhs(), difference.getRhs());
  }
  add(integer, Value());
}

/// The integer as its own code, however it is worked out.
std::optional<CodeTable> FactorFinder::tableOfRange(Value integer, bool isSigned) {
  llvm::ConstantRange range = analysis.context.facts.of(integer).range;
  APInt low = isSigned ? range.getSignedMin() : range.getUnsignedMin();
  APInt span = (isSigned ? range.getSignedMax() : range.getUnsignedMax()) - low;
  if (span.uge(kByteValues) || range.getBitWidth() < 8 || (!isSigned && low.getActiveBits() > 32))
    return std::nullopt;
  CodeTable table = {integer, low, {}};
  table.values.resize(std::max<size_t>(llvm::PowerOf2Ceil(span.getZExtValue() + 1), 2));
  for (uint64_t entry = 0; entry <= span.getZExtValue(); ++entry)
    table.values[entry] = (low + entry).roundToDouble(isSigned);
  return table;
}

/// A rounding before an addition is no small share of the result.
bool FactorFinder::skipsRoundingsSafely(size_t count) {
  int skipped = 0;
  for (Operation *op : llvm::reverse(ArrayRef(steps).take_front(count))) {
    if (auto round = dyn_cast<arith::TruncFOp>(op))
      skipped += !probe.tables().isExact(round.getIn(), cast<FloatType>(round.getType()));
    else if (skipped > 0 && isa<arith::AddFOp, arith::SubFOp>(op))
      return false;
  }
  return skipped <= kMostSkippedRoundings;
}

bool FactorFinder::canLookUp(const NarrowFactor &factor) const {
  return factor.entries.size() < kByteValues &&
         factor.entries.size() <= probe.kernel.machine.registerTableEntries;
}

std::optional<NarrowFactor> FactorFinder::asIntegers() {
  for (const Source &source : sources) {
    std::optional<double> unit = unitOf(source.table);
    if (!unit || !skipsRoundingsSafely(source.steps))
      continue;
    NarrowFactor factor;
    for (std::optional<double> value : source.table.values)
      factor.entries.push_back(value ? std::optional<int64_t>(*value / *unit) : std::nullopt);
    Interval range = factor.range();
    if (std::cmp_less(range.high - range.low, kByteValues) && (factor.ramp() || canLookUp(factor)))
      return finish(factor, source, *unit);
  }
  return std::nullopt;
}

std::optional<NarrowFactor> FactorFinder::asFloats(FloatType type) {
  for (const Source &source : sources) {
    if (source.zero || !skipsRoundingsSafely(source.steps))
      continue;
    // An FNUZ type reads OCP's bits as half their value.
    for (double unit : {1.0, 2.0, 0.5}) {
      std::optional<Entries> entries = spell(source.table, type, unit);
      if (!entries)
        continue;
      NarrowFactor factor = {.entries = *entries};
      std::optional<NarrowFactor::Ramp> ramp = factor.ramp();
      bool isStored = ramp && ramp->flip == 0 && ramp->base == 0;
      if (!isStored && entries->size() == kByteValues && spellsOcpAsFnuz(*entries)) {
        factor.isOcpAsFnuz = isStored = true;
        llvm::copy(llvm::seq<int64_t>(kByteValues), factor.entries.begin());
      }
      if (isStored || (type.getWidth() == 8 && canLookUp(factor)))
        return finish(factor, source, unit);
    }
  }
  return std::nullopt;
}

NarrowFactor FactorFinder::finish(NarrowFactor factor, const Source &source, double unit) {
  Builder b(end);
  Type f32 = b.getF32Type();
  const CodeTable &table = source.table;
  factor.end = end;
  factor.code = b.resize(b.sub(table.code, b.constant(table.code.getType(), table.first)), 8);
  factor.code = b.bitAnd(factor.code, std::ssize(table.values) - 1);
  factor.zero = source.zero;
  if (source.zero)
    factor.zeroRange = analysis.context.facts.of(source.zero).signedInterval();

  for (Operation *op : llvm::reverse(ArrayRef(steps).take_front(source.steps))) {
    if (op->getNumOperands() == 1)
      continue;
    Value shared = op->getOperand(analysis.of(op->getOperand(0)).uniform ? 0 : 1);
    auto apply = [&](Value value, double neutral) {
      OperationState state(op->getLoc(), op->getName(),
                           {value ? value : b.real(f32, neutral), shared}, f32);
      return b.OpBuilder::create(state)->getResult(0);
    };
    bool scales = isa<arith::MulFOp, arith::DivFOp>(op);
    if (scales)
      factor.scale = !factor.scale && isa<arith::MulFOp>(op) ? shared : apply(factor.scale, 1);
    if (factor.offset || !scales)
      factor.offset = apply(factor.offset, 0);
  }
  factor.exponent = factor.scale ? exponentOf(factor.scale) : Value();
  factor.unit = unit;
  if (unit != 1)
    factor.scale =
        factor.scale ? b.binary<arith::MulFOp>(factor.scale, b.real(f32, unit)) : b.real(f32, unit);
  return factor;
}

/// The first byte on the way back from the scale, if the scale is that byte as an E8M0.
Value FactorFinder::exponentOf(Value scale) {
  constexpr size_t kMaxOps = 32;
  llvm::SetVector<Value> behind;
  behind.insert(scale);
  for (size_t next = 0; next < std::min(behind.size(), kMaxOps); ++next) {
    Value value = behind[next];
    if (!value.getType().isInteger(8)) {
      if (Operation *op = value.getDefiningOp())
        behind.insert_range(op->getOperands());
      continue;
    }
    std::optional<SmallVector<double>> powers = valuesByByte(analysis, scale, value);
    bool isE8M0 = powers && llvm::all_of(llvm::enumerate(*powers), [](auto each) {
                    int byte = static_cast<int>(each.index());
                    return areSame(each.value(), byte == 0xFF ? NAN : std::ldexp(1.0, byte - 127));
                  });
    return isE8M0 ? value : Value();
  }
  return {};
}

} // namespace fly
