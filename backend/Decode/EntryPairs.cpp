#include "Decode/EntryPairs.h"

namespace fly {
namespace {

constexpr int64_t kLargestByte = 127;
constexpr unsigned kBytesInWord = 4;

bool negates(Value negative, Value positive) {
  auto difference = negative.getDefiningOp<arith::SubIOp>();
  return difference && difference.getRhs() == positive &&
         matchPattern(difference.getLhs(), m_Zero());
}

/// If in each lane one bit is stored, wherever it lies, and all others are zero.
std::optional<Field> soleBitOf(LaneAnalysis &analysis, Value value) {
  const std::optional<LaneBits> &bits = analysis.of(value).bits;
  if (!bits)
    return std::nullopt;
  SmallVector<BitSource> sources;
  for (unsigned lane = 0; lane < analysis.lanes; ++lane) {
    llvm::copy_if((*bits)[lane], std::back_inserter(sources),
                  [](BitSource bit) { return bit != BitSource{BitSource::kConstant, 0}; });
    if (sources.size() != lane + 1 || sources.back().origin == BitSource::kConstant ||
        sources.back().origin != sources.front().origin)
      return std::nullopt;
  }
  return Field{static_cast<int>(sources.front().origin), 0, 1,
               PerLane<int64_t>::build(
                   sources.size(), [&](size_t lane) -> int64_t { return sources[lane].position; })};
}

} // namespace

EntryPairs::EntryPairs(DecodeEmitter &emitter, Value value, FloatType format)
    : emitter(emitter), format(format) {
  // A byte loses nothing by the rounding.
  if (auto round = value.getDefiningOp<arith::TruncFOp>(); round && round.getType() == format)
    value = emitter.analysis.unaliased(round.getIn());
  auto convert = value.getDefiningOp<arith::SIToFPOp>();
  Value bytes = convert ? withoutSigns(emitter.analysis.unaliased(convert.getIn())) : Value();
  if (!bytes || !bytes.getType().isInteger(8))
    return;
  entries.emplace(emitter, emitter.analysis.unaliased(bytes));
  if (*entries && entries->count() % kBytesInWord == 0)
    tabulate();
}

Value EntryPairs::withoutSigns(Value integer) {
  auto select = integer.getDefiningOp<arith::SelectOp>();
  if (!select)
    return integer;
  if (!findSigns(select.getCondition()))
    return {};
  if (negates(select.getTrueValue(), select.getFalseValue()))
    return select.getFalseValue();
  signs->flip = ~signs->flip;
  return negates(select.getFalseValue(), select.getTrueValue()) ? select.getTrueValue() : Value();
}

bool EntryPairs::findSigns(Value condition) {
  auto compare = condition.getDefiningOp<arith::CmpIOp>();
  bool isZero = compare && compare.getPredicate() == Builder::Predicate::eq;
  if (compare && (isZero || compare.getPredicate() == Builder::Predicate::ne) &&
      matchPattern(compare.getRhs(), m_Zero()))
    storedSigns = soleBitOf(emitter.analysis, compare.getLhs());
  if (!storedSigns) {
    signs = LaneMasks::bitsOf(emitter, condition);
    return signs.has_value();
  }
  signs = {Value(), {}, uint8_t(isZero ? 0xFF : 0)};
  const PerLane<int64_t> &positions = storedSigns->positions;
  for (unsigned lane = 0; lane < emitter.analysis.lanes; ++lane) {
    if (positions[lane] >> 3 != positions[lane - lane % 2] >> 3)
      return false;
    signs->positions.push_back(positions[lane] & 7);
  }
  return true;
}

void EntryPairs::tabulate() {
  SmallVector<APInt> stored = *constantBits(entries->getLookup().getTable());
  SmallVector<int64_t> numbers;
  for (const APInt &entry : stored)
    for (unsigned piece = 0; piece < entries->count(); ++piece)
      numbers.push_back(entry.extractBits(8, 8 * piece).getSExtValue());
  least = *llvm::min_element(numbers);
  // The negative of -128 is -128.
  if (*llvm::max_element(numbers) - least > kLargestByte || least < -kLargestByte)
    return;
  for (auto [position, number] : llvm::enumerate(numbers)) {
    size_t piece = position % entries->count();
    size_t place = piece - piece % kBytesInWord + piece % 2 * 2 + piece / 2 % 2;
    stored[position / entries->count()].insertBits(number - least, 8 * place, 8);
  }
  table = std::move(stored);
}

/// One multiplication moves two bits of a byte to the tops of a word's halves.
Value EntryPairs::emitSigns(unsigned lane) const {
  Builder &b = emitter.kernel.b;
  Value byte = signs->shared
                   ? b.resize(emitter.emit(signs->shared), 32)
                   : emitter.emitBits(storedSigns->origin,
                                      storedSigns->positions[lane] - signs->positions[lane], 8,
                                      b.getI32Type());
  int64_t moves = (int64_t(1) << (15 - signs->positions[lane])) +
                  (int64_t(1) << (31 - signs->positions[lane + 1]));
  return b.bitAnd(b.mul(b.bitXor(byte, signs->flip), moves), 0x8000 * kBothHalves);
}

SmallVector<Value> EntryPairs::emit() const {
  Builder &b = emitter.kernel.b;
  auto both = [&](double number) {
    return b.integer(b.getI32Type(), bitsOf(number, format) * kBothHalves);
  };
  double magic = std::exp2(APFloat::semanticsPrecision(format.getFloatSemantics()) - 1);
  Value bytes = b.regroup(entries->emitEntries(table), 32);
  SmallVector<Value> words;
  for (unsigned lane = 0; lane < emitter.analysis.lanes; lane += 2) {
    Value word = b.shiftRight(b.lane(bytes, lane / kBytesInWord), lane % kBytesInWord * 4);
    word = MaskAndFlipOp::create(b, word, b.integer(word.getType(), kLargestByte * kBothHalves),
                                 both(magic));
    word = FmaPairOp::create(b, word, both(1), both(static_cast<double>(least) - magic), format);
    words.push_back(signs ? b.bitXor(word, emitSigns(lane)) : word);
  }
  return words;
}

} // namespace fly
