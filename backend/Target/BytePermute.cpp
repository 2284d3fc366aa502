// A table is held as planes: byte p of every entry, eight entries to a pair of registers. One
// permute then fetches byte p for four codes, and two more interleave two planes into halfwords.
#include "Target/GpuTarget.h"
#include "Target/Portable.h"

namespace fly {
namespace {

constexpr unsigned kQuad = 4;

/// Up to four codes in one word, at a selector's spacing. The other bits are junk.
struct Quad {
  Value word;
  /// The lanes that want each code.
  std::array<SmallVector<unsigned, 1>, kQuad> lanes;
  /// Where the codes start. Two quads in one word share their masking.
  unsigned shift = 0;
};

class PermuteLookup {
public:
  PermuteLookup(Builder &builder, LookupOp lookup, const GpuTarget &target)
      : b(builder), lookup(lookup), target(target), spacing(target.machine.selectorSpacing),
        length(llvm::PowerOf2Ceil(laneCount(lookup.getTable().getType()))) {}

  Value run() {
    unsigned bits = elementBits(lookup.getType());
    SmallVector<Value> planes;
    for (unsigned first = 0; first < bits; first += 8)
      planes.push_back(tablePlane(b, lookup.getTable(), first, 8));
    SmallVector<Value> results(laneCount(lookup.getType()));
    for (const Quad &quad : findQuads()) {
      auto fetched = llvm::map_to_vector(planes, [&](Value plane) { return fetch(plane, quad); });
      for (unsigned slot = 0; slot < kQuad; ++slot)
        for (unsigned lane : quad.lanes[slot])
          results[lane] = assemble(fetched, slot);
    }
    return b.bitcast(b.fromLanes(results), getElementTypeOrSelf(lookup.getType()));
  }

private:
  int64_t spread(std::array<int64_t, kQuad> fields, unsigned by) const {
    return fields[0] | fields[1] << by | fields[2] << 2 * by | fields[3] << 3 * by;
  }
  /// A selector's worth of fields, as often as a word has room for.
  Value repeated(std::array<int64_t, kQuad> fields) {
    return b.constant(b.getI32Type(),
                      APInt::getSplat(32, APInt(kQuad * spacing, spread(fields, spacing))));
  }
  Value inEachSlot(int64_t field) { return repeated({field, field, field, field}); }
  Value selector(std::array<int64_t, kQuad> bytes) {
    return b.integer(b.getI32Type(), spread(bytes, spacing));
  }

  /// Codes that already lie `distance` bits apart in a loaded word need no gathering.
  SmallVector<Quad> packedQuads(UnpackOp unpack, unsigned distance) {
    std::map<int64_t, SmallVector<unsigned, 1>> waiting;
    for (auto [lane, position] : llvm::enumerate(unpack.getPositions()))
      waiting[position].push_back(lane);
    SmallVector<Quad> quads;
    while (!waiting.empty()) {
      int64_t first = waiting.begin()->first;
      Quad &quad = quads.emplace_back();
      unsigned width = 0;
      for (unsigned slot = 0; slot < kQuad; ++slot) {
        if (auto entry = waiting.extract(first + int64_t(slot) * distance)) {
          quad.lanes[slot] = entry.mapped();
          width = slot * distance + unpack.getWidth();
        }
      }
      quad.shift = distance == 4 && first % 32 == 16 ? 16 : 0;
      quad.word = extractBits(b, unpack, first - quad.shift, quad.shift + width);
      if (distance != spacing) {
        // Bytes fold into nibbles in the order 0, 2, 1, 3.
        Value nibbles = b.bitAnd(quad.word, 0x0F0F0F0F);
        quad.word = b.bitOr(nibbles, b.shiftRight(nibbles, 12));
        std::swap(quad.lanes[1], quad.lanes[2]);
      }
    }
    return quads;
  }

  SmallVector<Quad> findQuads() {
    unsigned lanes = laneCount(lookup.getType());
    auto unpack = lookup.getCodes().getDefiningOp<UnpackOp>();
    if (unpack && unpack.getWidth() == llvm::Log2_32(length))
      for (unsigned distance : {spacing, 8U})
        if (auto quads = packedQuads(unpack, distance); quads.size() <= lanes / 3)
          return quads;
    SmallVector<Quad> quads;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      unsigned slot = lane % kQuad;
      if (slot == 0)
        quads.push_back({b.integer(b.getI32Type(), 0), {}});
      Value code = b.resize(b.lane(lookup.getCodes(), lane), 32);
      quads.back().word = b.bitOr(b.shiftLeft(code, slot * spacing), quads.back().word);
      quads.back().lanes[slot] = {lane};
    }
    return quads;
  }

  /// One plane's byte for each code of the quad.
  Value fetch(Value plane, const Quad &quad) {
    if (std::optional<APInt> same = splatValue(plane))
      return b.constant(b.getI32Type(), APInt::getSplat(32, *same));
    Value words = b.regroup(b.slice(plane, 0, 16), 32);
    Value choice = b.shiftRight(
        target.maskAndFlip(b, quad.word, inEachSlot((length - 1) & 7), inEachSlot(0)), quad.shift);
    Value low = target.permuteBytes(b, b.lane(words, 0), b.lane(words, 1), choice);
    if (length <= 8)
      return low;
    Value high = target.permuteBytes(b, b.lane(words, 2), b.lane(words, 3), choice);
    Value half =
        target.maskAndFlip(b, b.shiftRight(quad.word, 1), inEachSlot(4), repeated({0, 1, 2, 3}));
    return target.permuteBytes(b, low, high, b.shiftRight(half, quad.shift));
  }

  Value assemble(ArrayRef<Value> planes, unsigned slot) {
    if (planes.size() == 1)
      return b.resize(b.shiftRight(planes[0], slot * 8), 8);
    Value result = b.integer(b.getIntegerType(planes.size() * 8), 0);
    int64_t even = slot & ~1U;
    for (size_t plane = 0; plane < planes.size(); plane += 2) {
      Value pair = target.permuteBytes(b, planes[plane], planes[plane + 1],
                                       selector({even, even + 4, even + 1, even + 5}));
      Value half = b.resize(b.shiftRight(pair, slot % 2 * 16), 16);
      result = b.bitOr(b.shiftLeft(b.resize(half, planes.size() * 8), plane * 8), result);
    }
    return result;
  }

  Builder &b;
  LookupOp lookup;
  const GpuTarget &target;
  unsigned spacing, length;
};

} // namespace

Value lookUpByPermutes(Builder &builder, LookupOp lookup, const GpuTarget &target) {
  return PermuteLookup(builder, lookup, target).run();
}

} // namespace fly
