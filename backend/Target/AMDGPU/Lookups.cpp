#include "Target/AMDGPU/Lookups.h"

#include "Target/AMDGPU/Rocdl.h"
#include "Target/Portable.h"

namespace fly {
namespace {

class ConversionLookup {
public:
  ConversionLookup(Builder &builder, LookupOp lookup, const GpuTarget &target,
                   Conversion conversion)
      : b(builder), lookup(lookup), target(target), conversion(conversion),
        slotBits(bitsOf(conversion.format)), slots(slotBits == 6 ? 32 : 32 / slotBits),
        width(llvm::Log2_32_Ceil(laneCount(lookup.getTable().getType()))),
        results(laneCount(lookup.getType())) {}

  Value run() {
    Value codes = lookup.getCodes();
    APInt flip(8, 0);
    if (auto flipped = codes.getDefiningOp<arith::XOrIOp>();
        flipped && matchPattern(flipped.getRhs(), m_ConstantInt(&flip)))
      codes = flipped.getLhs();
    auto unpack = codes.getDefiningOp<UnpackOp>();
    if (unpack && unpack.getWidth() == width && (slotBits != 6 || (width == 6 && flip.isZero())))
      convertWhereTheyLie(unpack, flip.getZExtValue());
    else
      gatherAndConvert();
    unsigned bits = elementBits(lookup.getType());
    Value entries = b.resize(b.shiftRight(b.asBits(b.fromLanes(results)), 32 - bits), bits);
    return b.bitcast(entries, getElementTypeOrSelf(lookup.getType()));
  }

private:
  Value inEachSlot(uint64_t field) {
    return b.constant(b.getI32Type(), APInt::getSplat(32, APInt(slotBits, field)));
  }

  /// Codes that are a whole number of slots apart share an operand.
  void convertWhereTheyLie(UnpackOp unpack, uint64_t flip) {
    ArrayRef<int64_t> positions = unpack.getPositions();
    SmallVector<size_t> order = llvm::to_vector(llvm::seq(positions.size()));
    llvm::sort(order, [&](size_t a, size_t z) { return positions[a] < positions[z]; });
    for (size_t first : order) {
      if (results[first])
        continue;
      int64_t start = positions[first], span = slots * slotBits;
      // Starting in a word's first slot, an operand needs no other word.
      if (slotBits != 6)
        start -= start % 32 / slotBits * slotBits;
      SmallVector<Value> words;
      for (int64_t bit = 0; bit < span; bit += 32)
        words.push_back(extractBits(b, unpack, start + bit, 32 - slotBits + width));
      if (slotBits != 6 && (width < slotBits || flip != 0))
        words[0] =
            target.maskAndFlip(b, words[0], inEachSlot(llvm::maxUIntN(width)), inEachSlot(flip));
      for (auto [position, result] : llvm::zip_equal(positions, results))
        if (int64_t distance = position - start;
            !result && distance >= 0 && distance < span && distance % slotBits == 0)
          result = convert(b.fromLanes(words), distance / slotBits);
    }
  }

  void gatherAndConvert() {
    for (unsigned first = 0; first < results.size(); first += slots) {
      unsigned count = std::min<unsigned>(slots, results.size() - first);
      SmallVector<Value> words(slots * slotBits / 32, b.integer(b.getI32Type(), 0));
      for (unsigned slot = 0; slot < count; ++slot) {
        Value code = b.resize(b.lane(lookup.getCodes(), first + slot), 32);
        int64_t bit = slot * slotBits;
        for (int64_t word = bit / 32; word <= (bit + slotBits - 1) / 32; ++word)
          words[word] = b.bitOr(b.shiftBy(code, bit - 32 * word), words[word]);
      }
      for (unsigned slot = 0; slot < count; ++slot)
        results[first + slot] = convert(b.fromLanes(words), slot);
    }
  }

  /// The slots of one instruction each build it, and LLVM keeps one.
  Value convert(Value operand, unsigned slot) {
    Type f32 = b.getF32Type();
    Value scale = b.real(f32, conversion.scale);
    auto scaled = [&](Value value) { return b.binary<arith::MulFOp>(value, scale); };
    CodeFormat format = conversion.format;
    if (format == CodeFormat::Byte)
      return scaled(
          arith::UIToFPOp::create(b, f32, b.bitAnd(b.shiftRight(operand, slot * 8), 0xFF)));
    if (format == CodeFormat::E2M1)
      return b.lane(rocdl::widenFloat4Pair(b, operand, slot / 2, scale), slot % 2);
    if (slotBits == 6)
      return b.lane(rocdl::widenFloat6(b, format, operand, scale), slot);
    return scaled(b.lane(rocdl::widenFloat8Pair(b, format, operand, slot / 2), slot % 2));
  }

  Builder &b;
  LookupOp lookup;
  const GpuTarget &target;
  const Conversion conversion;
  const unsigned slotBits, slots, width;
  SmallVector<Value> results;
};

} // namespace

Value lookUpByConversion(Builder &builder, LookupOp lookup, const GpuTarget &target) {
  std::optional<Conversion> conversion =
      findConversion(target.machine.conversions, floatEntries(lookup.getTable()));
  return conversion ? ConversionLookup(builder, lookup, target, *conversion).run() : Value();
}

Value lookUpAcrossWave(Builder &b, LookupOp lookup, Value thread) {
  if (!lookup.getAcrossWave())
    return {};
  unsigned length = laneCount(lookup.getTable().getType()), width = llvm::Log2_32(length);
  Value entry =
      b.asBits(LLVM::ExtractElementOp::create(b, lookup.getTable(), b.bitAnd(thread, length - 1)));
  auto unpack = lookup.getCodes().getDefiningOp<UnpackOp>();
  SmallVector<Value> results;
  for (unsigned lane = 0; lane < laneCount(lookup.getType()); ++lane) {
    // The table repeats along the wave and an address's low bits are ignored, so junk may stay.
    Value address = unpack && unpack.getWidth() == width
                        ? extractBits(b, unpack, unpack.getPositions()[lane], width, /*at=*/2)
                        : b.shiftLeft(b.resize(b.lane(lookup.getCodes(), lane), 32), 2);
    results.push_back(rocdl::readLane(b, entry, address));
  }
  return b.bitcast(b.fromLanes(results), getElementTypeOrSelf(lookup.getType()));
}

} // namespace fly
