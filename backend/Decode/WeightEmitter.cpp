#include "Decode/WeightEmitter.h"

#include "Analysis/Evaluate.h"
#include "Decode/ByteLanes.h"
#include "Decode/EntryPairs.h"
#include "Decode/Subnormals.h"

namespace fly {
namespace {

constexpr unsigned kHalfBits = 16;

unsigned mantissaBits(FloatType type) { return type.getFPMantissaWidth() - 1; }

unsigned codeBits(const CodeTable &table) { return llvm::Log2_64(table.values.size()); }

bool everyEntry(const CodeTable &table, function_ref<bool(uint32_t, double)> holds) {
  return llvm::all_of(llvm::enumerate(table.values), [&](auto entry) {
    return !entry.value() || holds(entry.index(), *entry.value());
  });
}

/// Whether every integer in the range is a value of the type.
bool holdsIntegers(FloatType type, double low, double high) {
  double limit = std::exp2(type.getFPMantissaWidth());
  return low >= -limit && high <= limit && low == std::floor(low);
}

} // namespace

WeightEmitter::WeightEmitter(DecodeEmitter &emitter, Value weight)
    : emitter(emitter), analysis(emitter.analysis), b(emitter.kernel.b), weight(weight),
      format(cast<FloatType>(weight.getType())), scaled(emitter, weight) {
  if (!scaled.isNative() &&
      (format.isF16() || (format.isBF16() && emitter.kernel.machine.computesBFloatPairs)))
    pairs = pairsOf(weight);
}

SmallVector<int64_t> WeightEmitter::cheapestOrder() {
  Value code = emitter.tables().codeOf(weight);
  if (!code || format.isF32() || (scaled && !pairs))
    return {0};
  PerLane<int64_t> positions;
  if (std::optional<Field> field = analysis.soleFieldOf(code))
    positions = field->positions;
  else if (ByteLanes bytes(emitter, code); bytes)
    positions = PerLane<int64_t>(bytes.positions());
  else
    return {0};
  // A byte permute gives neighbouring nibbles in the order in which they are stored.
  if (!pairs && std::abs(positions[1] - positions[0]) == 4)
    return positions[1] < positions[0] ? SmallVector<int64_t>{1, 0} : SmallVector<int64_t>{0};
  for (int64_t distance = 1; 2 * distance <= analysis.lanes; distance *= 2) {
    if (positions[distance] - positions[0] != kHalfBits)
      continue;
    SmallVector<int64_t> order;
    for (int64_t lane = 0; lane < distance; ++lane)
      order.append({lane, lane + distance});
    return order;
  }
  return {0};
}

unsigned WeightEmitter::storedBits() {
  Value code = emitter.tables().codeOf(weight);
  std::optional<FieldLayout> layout = analysis.fieldsOf(code ? code : weight);
  return layout ? layout->usedBits() : 8;
}

Value WeightEmitter::emitWords() {
  if (pairs)
    return b.fromLanes(pairs());
  if (scaled)
    return b.regroup(b.asBits(scaled.emit()), 32);
  if (!format.isBF16() || emitter.kernel.machine.roundsToBFloat)
    defineRampInFloats();
  return b.regroup(b.asBits(b.broadcast(emitter.emit(weight), analysis.lanes)), 32);
}

/// If a weight is a ramp with a scale, an offset and a rounding at most, a table would cost more.
void WeightEmitter::defineRampInFloats() {
  constexpr int kMaxOps = 3;
  Value value = weight;
  for (int ops = 0; ops <= kMaxOps; ++ops) {
    value = analysis.unaliased(value);
    FloatType f32 = b.getF32Type();
    if (std::optional<Ramp> ramp = value.getType() == f32 ? findRamp(value, f32) : std::nullopt) {
      emitter.define(value, b.fromLanes(emitRamp(*ramp, f32)));
      emitter.stopTabulating();
      return;
    }
    Operation *op = value.getDefiningOp();
    if (!op || !isArithmetic(op))
      return;
    auto varying = llvm::filter_to_vector(op->getOperands(),
                                          [&](Value each) { return !analysis.of(each).uniform; });
    if (varying.size() != 1)
      return;
    value = varying.front();
  }
}

WeightEmitter::Recipe WeightEmitter::pairsOf(Value value) {
  const LaneInfo &info = analysis.of(value);
  if (info.alias)
    return pairsOf(info.alias);
  auto extend = value.getDefiningOp<arith::ExtFOp>();
  if (extend && extend.getIn().getType() == format)
    return pairsOf(extend.getIn());
  if (info.uniform) {
    if (!emitter.tables().isExact(value, format))
      return nullptr;
    return [this, value] { return Words(analysis.lanes / 2, splat(emitter.emit(value))); };
  }
  if (EntryPairs entries(emitter, value, format); entries)
    return [entries] { return entries.emit(); };
  if (std::optional<Ramp> ramp = findRamp(value, format))
    return [this, ramp] { return emitRamp(*ramp, format); };
  if (std::optional<CodeTable> table = emitter.tables().constantTable(value))
    return movedBits(*table);
  auto round = value.getDefiningOp<arith::TruncFOp>();
  if (round && value.getType() == format) {
    Value source = analysis.unaliased(round.getIn());
    Recipe recipe = pairsOfArithmetic(source.getDefiningOp());
    if (!recipe)
      recipe = pairsOf(source);
    return recipe || value != weight ? recipe : pairsOfLongScale(source.getDefiningOp());
  }
  return emitter.tables().isExact(value, format) ? pairsOfArithmetic(value.getDefiningOp())
                                                 : nullptr;
}

/// Of exact operands, so one rounding to 16 bits equals eager's two, by way of float32.
WeightEmitter::Recipe WeightEmitter::pairsOfArithmetic(Operation *op) {
  if (!isa_and_present<arith::MulFOp, arith::AddFOp, arith::SubFOp>(op))
    return nullptr;
  Recipe left = pairsOf(op->getOperand(0)), right = left ? pairsOf(op->getOperand(1)) : nullptr;
  if (!right)
    return nullptr;
  return [this, op, left, right] {
    Words words = left();
    Value constant = splat(isa<arith::MulFOp>(op) ? -0.0 : isa<arith::AddFOp>(op) ? 1 : -1);
    for (auto [word, other] : llvm::zip_equal(words, right()))
      word = isa<arith::MulFOp>(op) ? fma(word, other, constant) : fma(other, constant, word);
    return words;
  };
}

/// A scale of more bits than a `bf16` is the sum of two. The smaller product is all but exact, so
/// the result is eager's or, near a tie, the next value.
WeightEmitter::Recipe WeightEmitter::pairsOfLongScale(Operation *op) {
  if (!format.isBF16() || !isa_and_present<arith::MulFOp>(op))
    return nullptr;
  unsigned side = analysis.of(op->getOperand(0)).uniform ? 0 : 1;
  Value scale = op->getOperand(side), unscaled = op->getOperand(1 - side);
  Recipe codes =
      analysis.of(scale).uniform && scale.getType().isF32() ? pairsOf(unscaled) : nullptr;
  if (!codes)
    return nullptr;
  // From this exponent on, the smaller product's underflow is far below the result's last place.
  constexpr int kSafeProduct = -110, kRareScale = -60;
  int safe = kSafeProduct - std::min(knownStep(emitter, unscaled), 0);
  if (safe > kRareScale)
    return nullptr;
  isLongScale = true;
  guardsScale = knownStep(emitter, scale) < safe;
  return [this, scale, codes, safe] {
    Value whole = emitter.emit(scale);
    if (guardsScale)
      whole = nanIfBelow(b, whole, std::exp2(safe));
    Value high = b.topHalves(whole);
    Value rest = b.binary<arith::SubFOp>(
        whole, b.bitcast(b.bitAnd(b.asBits(whole), 0xFFFF0000), whole.getType()));
    // An infinity leaves NaN.
    Value low = splat(b.select(b.isNaN(rest), b.real(rest.getType(), 0), rest));
    Words words = codes();
    Value both = splat(high);
    for (Value &word : words)
      word = fma(word, both, fma(word, low, splat(-0.0)));
    return words;
  };
}

/// A small sign-and-magnitude float. Its magnitude goes to the bottom of the exponent, where
/// subnormals line up too, and a multiplication corrects the bias.
WeightEmitter::Recipe WeightEmitter::movedBits(const CodeTable &table) {
  unsigned width = codeBits(table), mantissa = mantissaBits(format);
  int64_t sign = int64_t(1) << (width - 1), toSign = kHalfBits - width;
  auto number = [&](uint64_t bits) {
    return APFloat(format.getFloatSemantics(), APInt(kHalfBits, bits)).convertToDouble();
  };
  for (unsigned shift = 0; width > 1 && shift <= mantissa && shift <= toSign; ++shift) {
    double scale = table.values[1].value_or(0) / number(1U << shift);
    if (!isValueOf(format, scale) || !everyEntry(table, [&](uint32_t code, double entry) {
          double moved = number((code & (sign - 1)) << shift | (code & sign) << toSign) * scale;
          return moved == entry && isValueOf(format, entry);
        }))
      continue;
    return [=, this] {
      Words words;
      int64_t magnitudes = ((sign - 1) << shift) * kBothHalves, signs = 0x8000 * kBothHalves;
      for (auto [word, offset] : emitCodes(table, 2, shift)) {
        Value codes = b.bitAnd(word, ((2 * sign - 1) << offset) * kBothHalves), moved;
        // Where the two shifted copies do not meet, one multiplication makes both.
        if (shift + width <= toSign)
          moved =
              b.bitAnd(b.mul(codes, ((1 << shift) + (1 << toSign)) >> offset), magnitudes | signs);
        else
          moved = b.bitOr(b.bitAnd(b.shiftLeft(codes, shift - offset), magnitudes),
                          b.bitAnd(b.shiftLeft(codes, toSign - offset), signs));
        words.push_back(fma(moved, splat(scale), splat(-0.0)));
      }
      return words;
    };
  }
  return nullptr;
}

std::optional<WeightEmitter::Ramp> WeightEmitter::findRamp(Value value, FloatType type) {
  Ramp ramp;
  std::optional<CodeTable> table = emitter.tables().constantTable(value);
  auto convert = value.getDefiningOp<arith::SIToFPOp>();
  auto difference = convert ? convert.getIn().getDefiningOp<arith::SubIOp>() : nullptr;
  if (!table && difference && analysis.of(difference.getRhs()).uniform) {
    table = emitter.tables().constantTable(difference.getLhs());
    ramp.zero = difference.getRhs();
    ramp.zeroRange = analysis.context.facts.of(ramp.zero).signedInterval();
  }
  if (!table || codeBits(*table) > mantissaBits(type))
    return std::nullopt;
  ramp.table = *table;

  auto fits = [&](double minuend, double limit) {
    if (!ramp.zero)
      return isValueOf(type, minuend);
    double low = minuend - static_cast<double>(ramp.zeroRange.high);
    double high = minuend - static_cast<double>(ramp.zeroRange.low);
    return holdsIntegers(type, low, high) && low >= -limit && high < limit;
  };
  double wraps = ramp.zero ? std::exp2(elementBits(ramp.zero.getType()) - 1) : 0;
  uint32_t all = table->values.size() - 1, top = (all + 1) / 2;
  // Counting down keeps the constant small where counting up would not.
  for (uint32_t flip : {0U, top, all, all ^ top}) {
    if (!table->values[flip] || !table->values[flip ^ 1])
      continue;
    ramp.flip = flip;
    ramp.base = *table->values[flip];
    ramp.step = *table->values[flip ^ 1] - ramp.base;
    auto isOnRamp = [&](uint32_t code, double entry) {
      return entry == ramp.base + ramp.step * (code ^ flip) && fits(entry, wraps);
    };
    auto addendFits = [&](unsigned exponent) {
      return fits(ramp.base - ramp.step * std::exp2(exponent), INFINITY);
    };
    if (isValueOf(type, ramp.step) && everyEntry(*table, isOnRamp) &&
        llvm::all_of(llvm::seq(codeBits(*table), mantissaBits(type) + 1), addendFits))
      return ramp;
  }
  return std::nullopt;
}

WeightEmitter::Words WeightEmitter::emitRamp(const Ramp &ramp, FloatType type, Value centre) {
  unsigned perWord = 32 / type.getWidth(), width = codeBits(ramp.table);
  int64_t copies = perWord == 2 ? kBothHalves : 1;
  Type f32 = b.getF32Type();
  Words words;
  for (auto [word, offset] : emitCodes(ramp.table, perWord, mantissaBits(type) - width)) {
    double magic = std::exp2(mantissaBits(type) - offset);
    Value shifted = MaskAndFlipOp::create(
        b, word, b.integer(word.getType(), (llvm::maxUIntN(width) << offset) * copies),
        b.integer(word.getType(), (bitsOf(magic, type) | ramp.flip << offset) * copies));
    Value addend = b.real(f32, ramp.base - ramp.step * magic);
    if (ramp.zero) {
      Value zero = b.resize(emitter.emit(ramp.zero), 32, /*isSigned=*/true);
      addend = b.binary<arith::SubFOp>(addend, arith::SIToFPOp::create(b, f32, zero));
    }
    if (centre)
      addend = b.binary<arith::SubFOp>(addend, centre);
    words.push_back(perWord == 2 ? fma(shifted, splat(ramp.step), splat(addend))
                                 : math::FmaOp::create(b, b.bitcast(shifted, f32),
                                                       b.real(f32, ramp.step), addend));
  }
  return words;
}

/// A code that can stay up to `maxOffset` bits above the bottom saves a shift.
SmallVector<WeightEmitter::Codes> WeightEmitter::emitCodes(const CodeTable &table, unsigned perWord,
                                                           unsigned maxOffset) {
  std::optional<Field> field = analysis.soleFieldOf(table.code);
  if (field && (!table.first.isZero() || field->width != codeBits(table)))
    field.reset();
  ByteLanes bytes(emitter, table.code);
  Value packed = bytes && table.first.isZero() ? bytes.emitWords() : Value();
  SmallVector<int64_t> places = packed ? bytes.positions() : SmallVector<int64_t>();
  SmallVector<Codes> words;
  for (unsigned lane = 0; lane < analysis.lanes; lane += perWord) {
    unsigned last = lane + perWord - 1, distance = (perWord - 1) * kHalfBits;
    if (packed && places[last] - places[lane] == distance && places[lane] % 32 + distance < 32) {
      unsigned bit = places[lane] % 32, offset = bit;
      while (offset > maxOffset)
        offset -= 8;
      words.push_back({b.shiftRight(b.lane(packed, places[lane] / 32), bit - offset), offset});
      continue;
    }
    if (field && field->positions[last] - field->positions[lane] == distance) {
      // Bytes before the lowest field may not belong to the tensor.
      int64_t lowest = llvm::divideFloorSigned(*llvm::min_element(field->positions.all()), 8) * 8;
      unsigned offset = (field->positions[lane] - lowest) % kHalfBits;
      while (offset > maxOffset)
        offset = offset >= 8 ? offset - 8 : 0;
      words.push_back({emitter.emitBits(field->origin, field->positions[lane] - offset,
                                        offset + distance + field->width, b.getI32Type()),
                       offset});
      continue;
    }
    Value entries = b.sub(emitter.emit(table.code), b.constant(table.code.getType(), table.first));
    Value word = b.resize(b.lane(entries, lane), 32);
    if (perWord == 2)
      word = b.bitOr(word, b.shiftLeft(b.resize(b.lane(entries, last), 32), kHalfBits));
    words.push_back({word, 0});
  }
  return words;
}

/// A word of two copies of a float that is exact in the weight's format, or of such a float's bits.
Value WeightEmitter::splat(Value real) {
  if (std::optional<SmallVector<APInt>> bits = constantBits(real); bits && real.getType().isF32())
    real = b.real(format, bits->front().bitsToFloat());
  if (!real.getType().isF32())
    return b.mul(b.resize(b.asBits(real), 32), kBothHalves);
  Value pair = arith::TruncFOp::create(b, Builder::withLanes(format, 2), b.broadcast(real, 2));
  return b.regroup(b.asBits(pair), 32);
}

Value WeightEmitter::fma(Value left, Value right, Value addend) {
  return FmaPairOp::create(b, left, right, addend, format);
}

} // namespace fly
