#include "Decode/NarrowWords.h"

#include "Decode/ByteLanes.h"

namespace fly {
namespace {

constexpr int64_t kSigns = 0x80 * kEachByte, kMagnitudes = 0x7F * kEachByte;

SmallVector<int64_t> lanesInOrderOf(unsigned lanes, auto key) {
  auto order = llvm::to_vector(llvm::seq<int64_t>(lanes));
  std::ranges::sort(order, {}, [&](int64_t lane) { return std::pair(key(lane), lane); });
  return llvm::is_sorted(order) ? SmallVector<int64_t>{0} : order;
}

/// -0 becomes 0, and each NaN takes its place.
Value ocpToFnuz(Builder &b, Value words) {
  Value magnitudes = b.bitAnd(words, kMagnitudes);
  Value kept = b.bitAnd(words, b.bitOr(b.add(magnitudes, kMagnitudes), kMagnitudes));
  Value nans = b.bitAnd(b.add(magnitudes, kEachByte), kSigns);
  return b.bitOr(b.bitXor(kept, b.sub(nans, b.shiftRight(nans, 7))), nans);
}

} // namespace

NarrowWords::NarrowWords(NarrowFactor narrow, Type element)
    : factor(std::move(narrow)), element(element), byte(factor.byteLess(0)) {
  if (factor.zero) {
    Builder b(factor.end);
    byte = b.sub(byte, b.resize(factor.zero, 8));
  }
}

SmallVector<int64_t> NarrowWords::cheapestOrder(DecodeEmitter &terms) const {
  unsigned lanes = terms.analysis.lanes;
  std::optional<Field> field = terms.analysis.soleFieldOf(factor.code);
  bool permutesNibbles = !factor.ramp() && terms.kernel.machine.selectorSpacing == 4 && field &&
                         std::abs(field->positions[1] - field->positions[0]) == 4;
  if (field && (elementBits(element) < 8 || permutesNibbles))
    return lanesInOrderOf(lanes, [&](int64_t lane) { return field->positions[lane]; });
  ByteLanes bytes(terms, factor.code, /*takesOneField=*/true);
  if (!bytes)
    return {0};
  return lanesInOrderOf(lanes, [places = bytes.positions()](int64_t lane) { return places[lane]; });
}

unsigned NarrowWords::storedBits(DecodeEmitter &terms) const {
  std::optional<FieldLayout> layout = terms.analysis.fieldsOf(factor.code);
  return layout ? layout->usedBits() : 8;
}

Value NarrowWords::emit(DecodeEmitter &terms) const {
  Builder &b = terms.kernel.b;
  if (elementBits(element) < 8)
    return emitPacked(terms);
  std::optional<NarrowFactor::Ramp> ramp = factor.ramp();
  Value words = ramp ? emitRamp(terms, *ramp) : Value();
  if (!words)
    words = b.regroup(b.broadcast(terms.emit(byte), terms.analysis.lanes), 32);
  return factor.isOcpAsFnuz ? ocpToFnuz(b, words) : words;
}

/// Null unless the codes come out of memory in words, in the order of the lanes.
Value NarrowWords::emitRamp(DecodeEmitter &terms, NarrowFactor::Ramp ramp) const {
  Builder &b = terms.kernel.b;
  ByteLanes bytes(terms, factor.code, /*takesOneField=*/true);
  bool onlyFlips = !factor.zero && ramp.base % 0x80 == 0;
  if (!bytes || !llvm::is_sorted(bytes.positions()) ||
      (factor.entries.size() > 0x80 && !onlyFlips) ||
      (factor.zero && !terms.analysis.of(factor.zero).uniform))
    return {};
  if (onlyFlips)
    return b.bitXor(bytes.emitWords(), ((ramp.flip ^ ramp.base) & 0xFF) * kEachByte);
  Value addend = b.integer(b.getI32Type(), ramp.base);
  if (factor.zero)
    addend = b.sub(addend, b.resize(terms.emit(factor.zero), 32));
  addend = b.mul(b.bitAnd(addend, 0xFF), kEachByte);
  // Two numbers below 128 carry nothing into the next byte.
  Value sums =
      b.add(b.bitXor(bytes.emitWords(), ramp.flip * kEachByte), b.bitAnd(addend, kMagnitudes));
  return b.bitXor(sums, b.bitAnd(addend, kSigns));
}

Value NarrowWords::emitPacked(DecodeEmitter &terms) const {
  Builder &b = terms.kernel.b;
  int64_t lanes = terms.analysis.lanes, bits = elementBits(element), count = lanes * bits / 32;
  std::optional<Field> field = terms.analysis.soleFieldOf(factor.code);
  if (field && field->width == bits && llvm::all_of(llvm::seq(lanes), [&](int64_t lane) {
        return field->positions[lane] == field->positions[0] + lane * bits;
      }))
    return terms.emitBits(
        field->origin,
        llvm::map_to_vector(llvm::seq(count),
                            [&](int64_t word) { return field->positions[0] + word * 32; }),
        32, b.getI32Type());
  Value codes = b.resize(terms.emit(byte), 32);
  SmallVector<Value> words(count, b.zeros(b.getI32Type()));
  for (int64_t lane = 0; lane < lanes; ++lane)
    for (int64_t word = lane * bits / 32; word * 32 < (lane + 1) * bits; ++word)
      words[word] = b.bitOr(b.shiftBy(b.lane(codes, lane), lane * bits - word * 32), words[word]);
  return b.fromLanes(words);
}

} // namespace fly
