#include "Target/CPU/VectorLowering.h"

#include "Target/Portable.h"

namespace fly {
namespace {

/// An instruction that looks up `lanes` codes in `entries` entries of `bits` each.
struct Permute {
  unsigned bits, lanes, entries;
  Value (*emit)(Builder &builder, Value table, Value codes);
};

Value permuteTwo(Builder &b, StringRef name, Value table, Value codes) {
  unsigned lanes = laneCount(codes.getType());
  Value low = b.slice(table, 0, lanes);
  return b.intrinsic(name, codes.getType(), {low, codes, b.slice(table, lanes, lanes)});
}

constexpr Permute kBytes256 = {8, 32, 16, [](Builder &b, Value table, Value codes) {
  return b.intrinsic("llvm.x86.avx2.pshuf.b", codes.getType(), {b.concatenate({table, table}), codes});
}};
constexpr Permute kWords512 = {16, 32, 32, [](Builder &b, Value table, Value codes) {
  return b.intrinsic("llvm.x86.avx512.permvar.hi.512", codes.getType(), {table, codes});
}};
constexpr Permute kWords1024 = {16, 32, 64, [](Builder &b, Value table, Value codes) {
  return permuteTwo(b, "llvm.x86.avx512.vpermi2var.hi.512", table, codes);
}};
constexpr Permute kDoubleWords512 = {32, 16, 16, [](Builder &b, Value table, Value codes) {
  return b.intrinsic("llvm.x86.avx512.permvar.si.512", codes.getType(), {table, codes});
}};
constexpr Permute kDoubleWords1024 = {32, 16, 32, [](Builder &b, Value table, Value codes) {
  return permuteTwo(b, "llvm.x86.avx512.vpermi2var.d.512", table, codes);
}};

const Permute &choosePermute(Permutes permutes, unsigned bits, unsigned length) {
  if (permutes == Permutes::Avx2 || (bits == 8 && length <= kBytes256.entries))
    return kBytes256;
  for (const Permute *permute : {&kDoubleWords512, &kDoubleWords1024, &kWords512})
    if (length <= permute->entries && (bits >= permute->bits || permute == &kWords512))
      return *permute;
  return kWords1024;
}

/// A table that is too long is looked up in halves, and a bit of the code picks one.
Value lookUpPart(Builder &b, const Permute &permute, Value table, unsigned first, unsigned length,
                 Value codes) {
  if (length <= permute.entries) {
    // A byte shuffle gives 0 for a code from 128 on; the others ignore the high bits.
    bool hasHighBit = permute.bits == 8 && laneCount(table.getType()) > 128;
    return permute.emit(b, b.slice(table, first, permute.entries),
                        hasHighBit ? b.bitAnd(codes, 15) : codes);
  }
  unsigned half = length / 2;
  Value low = lookUpPart(b, permute, table, first, half, codes);
  Value high = lookUpPart(b, permute, table, first + half, half, codes);
  return b.select(b.compare(Builder::Predicate::eq, b.bitAnd(codes, half), 0), low, high);
}

} // namespace

Value unpackByShuffle(Builder &b, UnpackOp unpack) {
  ArrayRef<int64_t> positions = unpack.getPositions();
  int64_t width = unpack.getWidth();
  auto shifts = llvm::map_to_vector(positions, [](int64_t position) { return position % 8; });
  uint64_t needed = *llvm::max_element(shifts) + width;
  // No x86 shifts the bytes of a vector by different counts.
  unsigned bits = std::max<unsigned>(llvm::PowerOf2Ceil(needed), llvm::all_equal(shifts) ? 8 : 16);
  if (bits > 64)
    return {};

  SmallVector<int64_t> bytes;
  for (int64_t position : positions)
    for (int64_t byte = 0; byte < bits / 8; ++byte)
      // Bytes that the mask drops could be any, but LLVM would let such a byte poison its lane.
      bytes.push_back(std::min(position / 8 + byte, (position + width - 1) / 8));
  Value source = b.concatenate(
      llvm::map_to_vector(unpack.getPieces(), [&](Value piece) { return b.regroup(piece, 8); }));
  Value lanes = b.regroup(b.pick(source, bytes), bits);
  lanes = b.shiftRight(lanes, b.integers(b.getIntegerType(bits), shifts));
  return b.resize(b.bitAnd(lanes, static_cast<int64_t>(llvm::maxUIntN(width))),
                  elementBits(unpack.getType()));
}

Value lookUpInVectors(Builder &b, LookupOp lookup, Permutes permutes) {
  unsigned bits = elementBits(lookup.getType()), lanes = laneCount(lookup.getType());
  unsigned length = llvm::PowerOf2Ceil(laneCount(lookup.getTable().getType()));
  const Permute &permute = choosePermute(permutes, bits, length);
  Value codes = b.resize(lookup.getCodes(), permute.bits);
  Value result = b.integer(Builder::withLanes(b.getIntegerType(bits), lanes), 0);
  for (unsigned first = 0; first < bits; first += permute.bits) {
    Value plane = tablePlane(b, lookup.getTable(), first, permute.bits), fetched;
    if (std::optional<APInt> same = splatValue(plane)) {
      fetched = b.constant(codes.getType(), *same);
    } else {
      SmallVector<Value> parts;
      for (unsigned lane = 0; lane < lanes; lane += permute.lanes)
        parts.push_back(lookUpPart(b, permute, plane, 0, length, b.slice(codes, lane, permute.lanes)));
      fetched = b.slice(b.concatenate(parts), 0, lanes);
    }
    result = b.bitOr(b.shiftLeft(b.resize(fetched, bits), first), result);
  }
  return b.bitcast(result, getElementTypeOrSelf(lookup.getType()));
}

} // namespace fly
