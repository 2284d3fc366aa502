#include "Target/CPU/VectorFields.h"

#include "Target/Portable.h"

namespace fly {
namespace {

Value bytesOf(Builder &b, UnpackOp unpack) {
  return b.concatenate(
      llvm::map_to_vector(unpack.getPieces(), [&](Value piece) { return b.regroup(piece, 8); }));
}

/// By their first bits, the planes that a code is put together from. False if it is anything else.
bool findPlanes(Value code, std::map<int64_t, UnpackOp> &planes) {
  if (auto both = code.getDefiningOp<arith::OrIOp>())
    return findPlanes(both.getLhs(), planes) && findPlanes(both.getRhs(), planes);
  auto shift = code.getDefiningOp<arith::ShLIOp>();
  std::optional<APInt> first = shift ? splatValue(shift.getRhs()) : APInt(8, 0);
  auto unpack = (shift ? shift.getLhs() : code).getDefiningOp<UnpackOp>();
  return first && unpack && planes.emplace(first->getZExtValue(), unpack).second;
}

/// Of lanes of 32 bits. Spelled as masks, LLVM would take two instructions wherever they share one.
Value selectBits(Builder &b, int64_t mask, Value masked, Value others) {
  constexpr int64_t kSecondUnderThird = 0xD8;
  Type type = Builder::withLanes(b.getI32Type(), 16);
  SmallVector<Value> parts;
  for (unsigned lane = 0; lane < laneCount(masked.getType()); lane += 16)
    parts.push_back(
        b.intrinsic("llvm.x86.avx512.pternlog.d.512", type,
                    {b.slice(others, lane, 16), b.slice(masked, lane, 16), b.integer(type, mask),
                     b.integer(b.getI32Type(), kSecondUnderThird)}));
  return b.concatenate(parts);
}

/// Lanes of `bits` that start with the byte in which each field does.
Value bytesAround(Builder &b, UnpackOp unpack, ArrayRef<int64_t> positions, unsigned bits) {
  int64_t width = unpack.getWidth();
  SmallVector<int64_t> bytes;
  for (int64_t position : positions)
    for (int64_t byte = 0; byte < bits / 8; ++byte)
      // Bytes that the mask drops could be any, but LLVM would let such a byte poison its lane.
      bytes.push_back(std::min(position / 8 + byte, (position + width - 1) / 8));
  return b.regroup(b.pick(bytesOf(b, unpack), bytes), bits);
}

} // namespace

Value atTopOfHalves(Builder &b, Value codes, unsigned width) {
  auto unpack = codes.getDefiningOp<UnpackOp>();
  if (!unpack || unpack.getWidth() != width || laneCount(codes.getType()) == 1)
    return b.shiftLeft(b.resize(codes, 16), 16 - width);
  auto factors = llvm::map_to_vector(unpack.getPositions(), [&](int64_t position) {
    return int64_t(1) << (16 - width - position % 8);
  });
  return b.mul(bytesAround(b, unpack, unpack.getPositions(), 16),
               b.integers(b.getI16Type(), factors));
}

Value shuffleFields(Builder &b, UnpackOp unpack, ArrayRef<int64_t> positions) {
  int64_t width = unpack.getWidth();
  auto shifts = llvm::map_to_vector(positions, [](int64_t position) { return position % 8; });
  uint64_t needed = *llvm::max_element(shifts) + width;
  // No x86 shifts the bytes of a vector by different counts.
  unsigned bits = std::max<unsigned>(llvm::PowerOf2Ceil(needed), llvm::all_equal(shifts) ? 8 : 16);
  if (bits > 64)
    return {};
  return b.shiftRight(bytesAround(b, unpack, positions, bits),
                      b.integers(b.getIntegerType(bits), shifts));
}

Value widenFields(Builder &b, UnpackOp unpack, ArrayRef<int64_t> positions, unsigned bits,
                  unsigned count, int64_t firstBit) {
  for (auto [lane, position] : llvm::enumerate(positions))
    if (position != positions[lane - lane % count] + 8 * int64_t(lane % count) ||
        position % 8 + unpack.getWidth() > 8 || positions.size() % count != 0)
      return {};
  SmallVector<Value> parts;
  for (size_t lane = 0; lane < positions.size(); lane += count) {
    Value bytes = b.slice(bytesOf(b, unpack), positions[lane] / 8, count);
    Value wide = b.resize(bytes, bits);
    // Keeps LLVM from shifting the bytes first, which x86 has no instruction for.
    if (bits > 8 && unpack.getWidth() < 8)
      wide = inRegister(b, wide, 'v');
    int64_t down = positions[lane] % 8 - firstBit;
    parts.push_back(down < 0 ? b.shiftLeft(wide, -down) : b.shiftRight(wide, down));
  }
  return b.concatenate(parts);
}

Value joinPlanes(Builder &b, Value codes, unsigned width, int64_t firstBit) {
  std::map<int64_t, UnpackOp> planes;
  if (!findPlanes(codes, planes) || planes.size() < 2)
    return {};
  Value joined;
  int64_t filled = 0;
  for (auto [first, unpack] : planes) {
    Value plane = widenFields(b, unpack, unpack.getPositions(), 32, 16, firstBit + first);
    if (!plane || first != filled)
      return {};
    auto below = static_cast<int64_t>(llvm::maxUIntN(firstBit + first + 1) / 2);
    joined = joined ? selectBits(b, below, joined, plane) : plane;
    filled += unpack.getWidth();
  }
  return filled == width ? joined : Value();
}

Value unpackByShuffle(Builder &b, UnpackOp unpack, unsigned vectorFloats) {
  bool isWidened = llvm::all_of(unpack->getUsers(), [](Operation *user) {
    return isa<arith::ExtUIOp, arith::UIToFPOp>(user) &&
           elementBits(user->getResult(0).getType()) == 32;
  });
  ArrayRef<int64_t> positions = unpack.getPositions();
  Value lanes = isWidened && vectorFloats != 0 ? widenFields(b, unpack, positions, 32, vectorFloats)
                                               : Value();
  for (unsigned count = 64; !lanes && count >= 16; count /= 2)
    lanes = widenFields(b, unpack, positions, 8, count);
  if (!lanes)
    lanes = shuffleFields(b, unpack, positions);
  if (!lanes)
    return {};
  Value fields = b.bitAnd(lanes, static_cast<int64_t>(llvm::maxUIntN(unpack.getWidth())));
  // LLVM would narrow the lanes only to widen them again.
  if (elementBits(fields.getType()) == 32)
    unpack->replaceUsesWithIf(ValueRange(fields),
                              [](OpOperand &use) { return isa<arith::UIToFPOp>(use.getOwner()); });
  return b.resize(fields, elementBits(unpack.getType()));
}

} // namespace fly
