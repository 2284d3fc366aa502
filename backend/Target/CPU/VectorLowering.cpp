// The x86vector dialect has none of these permutes, nor the conversion of two vectors at once, so
// they are intrinsics by name.
#include "Target/CPU/VectorLowering.h"

#include "Target/CPU/VectorFields.h"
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

constexpr Permute kNeonBytes = {8, 16, 16, [](Builder &b, Value table, Value codes) {
                                  return b.intrinsic("llvm.aarch64.neon.tbl1", codes.getType(),
                                                     {table, b.bitAnd(codes, 15)});
                                }};
constexpr Permute kBytes256 = {8, 32, 16, [](Builder &b, Value table, Value codes) {
                                 return b.intrinsic("llvm.x86.avx2.pshuf.b", codes.getType(),
                                                    {b.concatenate({table, table}), codes});
                               }};
constexpr Permute kBytes512 = {8, 64, 16, [](Builder &b, Value table, Value codes) {
                                 return b.intrinsic(
                                     "llvm.x86.avx512.pshuf.b.512", codes.getType(),
                                     {b.concatenate({table, table, table, table}), codes});
                               }};
constexpr Permute kWords512 = {16, 32, 32, [](Builder &b, Value table, Value codes) {
                                 return b.intrinsic("llvm.x86.avx512.permvar.hi.512",
                                                    codes.getType(), {table, codes});
                               }};
constexpr Permute kWords1024 = {16, 32, 64, [](Builder &b, Value table, Value codes) {
                                  return permuteTwo(b, "llvm.x86.avx512.vpermi2var.hi.512", table,
                                                    codes);
                                }};
constexpr Permute kDoubleWords512 = {32, 16, 16, [](Builder &b, Value table, Value codes) {
                                       return b.intrinsic("llvm.x86.avx512.permvar.si.512",
                                                          codes.getType(), {table, codes});
                                     }};
constexpr Permute kDoubleWords1024 = {32, 16, 32, [](Builder &b, Value table, Value codes) {
                                        return permuteTwo(b, "llvm.x86.avx512.vpermi2var.d.512",
                                                          table, codes);
                                      }};

const Permute &choosePermute(Permutes permutes, unsigned bits, unsigned length, unsigned lanes) {
  if (permutes == Permutes::Neon)
    return kNeonBytes;
  if (permutes == Permutes::Avx2 || (bits == 8 && length <= kBytes256.entries))
    return permutes == Permutes::Avx512 && lanes >= kBytes512.lanes ? kBytes512 : kBytes256;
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

/// Four planes of 32 bytes as 32 words, with no move between the halves of a register. The words
/// come out in order if the planes hold their groups of four in the order 0, 2, 4, 6, 1, 3, 5, 7.
Value interleaveInHalves(Builder &b, ArrayRef<Value> planes) {
  auto zip = [&](Value first, Value second, int64_t part) {
    int64_t lanes = laneCount(first.getType());
    SmallVector<int64_t> positions;
    for (int64_t half : {int64_t(0), lanes / 2})
      for (int64_t lane = half + part * lanes / 4; lane < half + (part + 1) * lanes / 4; ++lane)
        positions.append({lane, lanes + lane});
    return b.regroup(vector::ShuffleOp::create(b, first, second, positions),
                     2 * elementBits(first.getType()));
  };
  SmallVector<Value> words;
  for (int64_t part = 0; part < 4; ++part)
    words.push_back(
        zip(zip(planes[0], planes[1], part / 2), zip(planes[2], planes[3], part / 2), part % 2));
  return b.concatenate(words);
}

/// The table again and again. Where it is worked out from scalars, that takes no shuffle.
Value repeatedOperands(Builder &b, Value table, unsigned entries) {
  unsigned length = laneCount(table.getType());
  Operation *op = table.getDefiningOp();
  if (length >= entries)
    return table;
  if (auto broadcast = dyn_cast_if_present<vector::BroadcastOp>(op);
      broadcast && !isa<VectorType>(broadcast.getSourceType()))
    return b.broadcast(broadcast.getSource(), entries);
  if (isa_and_present<arith::MulFOp, arith::AddFOp, arith::SubFOp>(op)) {
    auto operands = llvm::map_to_vector(op->getOperands(),
                                        [&](Value it) { return repeatedOperands(b, it, entries); });
    OperationState longer(op->getLoc(), op->getName(), operands, operands.front().getType(),
                          op->getAttrs());
    return b.create(longer)->getResult(0);
  }
  return b.pick(table, llvm::map_to_vector(llvm::seq<int64_t>(entries),
                                           [&](int64_t entry) { return entry % length; }));
}

Value repeated(Builder &b, Value table, unsigned entries) {
  Value longer = repeatedOperands(b, table, entries);
  // Keeps LLVM from looking up each factor, and multiplying afterwards.
  bool isProduct = longer != table && longer.getDefiningOp<arith::MulFOp>();
  return isProduct && totalBits(longer.getType()) == 512 ? inRegister(b, longer, 'v') : longer;
}

/// 32 codes as `interleaveInHalves` needs them, with no shuffle if that is how they are stored.
Value inOrderOfHalves(Builder &b, Value codes) {
  constexpr int64_t kQuads[] = {0, 2, 4, 6, 1, 3, 5, 7};
  if (auto unpack = codes.getDefiningOp<UnpackOp>()) {
    auto positions = llvm::map_to_vector(llvm::seq(32), [&](int lane) {
      return unpack.getPositions()[kQuads[lane / 4] * 4 + lane % 4];
    });
    if (Value fields = widenFields(b, unpack, positions, 8, 16))
      return b.bitAnd(fields, static_cast<int64_t>(llvm::maxUIntN(unpack.getWidth())));
  }
  return b.regroup(b.pick(b.regroup(codes, 32), kQuads), 8);
}

/// For 64 entries of 32 bits whose low halves are zero; null otherwise. With lanes i and i + 16 in
/// one word, a shift and a mask widen them, where two more permutes would.
Value lookUpTopHalves(Builder &b, Value table, UnpackOp unpack) {
  ArrayRef<int64_t> positions = unpack.getPositions();
  std::optional<APInt> low = splatValue(tablePlane(b, table, 0, 16));
  if (!low || !low->isZero() || positions.size() % 32 != 0)
    return {};
  SmallVector<Value> parts;
  for (size_t first = 0; first < positions.size(); first += 32) {
    auto paired = llvm::map_to_vector(llvm::seq<size_t>(32), [&](size_t lane) {
      return positions[first + lane / 2 + lane % 2 * 16];
    });
    Value codes = b.resize(shuffleFields(b, unpack, paired), 16);
    Value words = b.regroup(kWords1024.emit(b, tablePlane(b, table, 16, 16), codes), 32);
    parts.append({b.shiftLeft(words, 16), b.bitAnd(words, 0xFFFF0000)});
  }
  return b.concatenate(parts);
}

/// The same for a code in planes, which goes to the top half of its own lane.
Value lookUpTopHalvesOfPlanes(Builder &b, Value table, Value codes) {
  std::optional<APInt> low = splatValue(tablePlane(b, table, 0, 16));
  Value joined = low && low->isZero() ? joinPlanes(b, codes, 6, 16) : Value();
  if (!joined)
    return {};
  SmallVector<Value> parts;
  for (unsigned lane = 0; lane < laneCount(joined.getType()); lane += 16) {
    Value words =
        kWords1024.emit(b, tablePlane(b, table, 16, 16), b.regroup(b.slice(joined, lane, 16), 16));
    parts.push_back(b.bitAnd(b.regroup(words, 32), 0xFFFF0000));
  }
  return b.concatenate(parts);
}

/// The same sign, exponent and mantissa in the fields of an `f16`, whose bias is larger.
Value halvesOfFloat8(Builder &b, Value codes, CodeFormat format) {
  Value halves = b.resize(b.resize(codes, 8), 16, /*isSigned=*/true);
  if (format == CodeFormat::E5M2)
    return b.shiftLeft(halves, 8);
  // The exponent has one bit more. Only a NaN carries into it, and so stays one.
  constexpr int64_t kTopBit = 0x4000, kLowestBit = 0x80;
  halves = b.bitAnd(b.shiftLeft(halves, 7), ~kTopBit);
  return b.bitOr(halves, b.bitAnd(b.add(halves, kLowestBit), kTopBit));
}

Value halvesOfFloat6(Builder &b, Value codes, CodeFormat format) {
  constexpr int64_t kSign = 0x8000, kMagnitude = 0x7C00;
  int64_t down = 5 - exponentBitsOf(format);
  Value halves = b.binary<arith::ShRSIOp>(atTopOfHalves(b, codes, 6), down);
  return b.bitAnd(halves, kSign | kMagnitude >> down);
}

} // namespace

Value lookUpInVectors(Builder &b, LookupOp lookup, Permutes permutes) {
  unsigned bits = elementBits(lookup.getType()), lanes = laneCount(lookup.getType());
  unsigned length = llvm::PowerOf2Ceil(laneCount(lookup.getTable().getType()));
  const Permute &permute = choosePermute(permutes, bits, length, lanes);
  Value codes = lookup.getCodes(), table = lookup.getTable();
  // A table that repeats to the permute's length makes the bits above a code irrelevant.
  auto unpack = codes.getDefiningOp<UnpackOp>();
  if (unpack && permute.bits > 8 && 1U << unpack.getWidth() == laneCount(table.getType()) &&
      (table.getDefiningOp<TableRowOp>() || length >= permute.entries || permute.bits == 32)) {
    if (&permute == &kWords1024 && length == permute.entries && bits == 32)
      if (Value entries = lookUpTopHalves(b, table, unpack))
        return b.bitcast(entries, getElementTypeOrSelf(lookup.getType()));
    codes = widenFields(b, unpack, unpack.getPositions(), permute.bits, permute.lanes);
    if (!codes)
      codes = shuffleFields(b, unpack, unpack.getPositions());
    table = repeated(b, table, permute.entries);
  } else if (bits == 32 && length == laneCount(table.getType())) {
    if (&permute == &kWords1024 && length == permute.entries)
      if (Value entries = lookUpTopHalvesOfPlanes(b, table, codes))
        return b.bitcast(entries, getElementTypeOrSelf(lookup.getType()));
    if (Value joined =
            permute.bits == 32 ? joinPlanes(b, codes, llvm::Log2_32(length), 0) : Value()) {
      codes = joined;
      table = repeated(b, table, permute.entries);
    }
  }
  codes = b.resize(codes, permute.bits);
  bool staysInHalves = &permute == &kBytes256 && bits == 32 && lanes == permute.lanes;
  if (staysInHalves)
    codes = inOrderOfHalves(b, codes);
  SmallVector<Value> planes;
  for (unsigned first = 0; first < bits; first += permute.bits) {
    Value plane = tablePlane(b, table, first, permute.bits), fetched;
    if (std::optional<APInt> same = splatValue(plane)) {
      fetched = b.constant(codes.getType(), *same);
    } else {
      SmallVector<Value> parts;
      for (unsigned lane = 0; lane < lanes; lane += permute.lanes)
        parts.push_back(
            lookUpPart(b, permute, plane, 0, length, b.slice(codes, lane, permute.lanes)));
      fetched = b.slice(b.concatenate(parts), 0, lanes);
    }
    planes.push_back(fetched);
  }
  if (staysInHalves)
    return b.bitcast(interleaveInHalves(b, planes), getElementTypeOrSelf(lookup.getType()));
  SmallVector<int64_t> interleaved;
  for (int64_t lane = 0; lane < lanes; ++lane)
    for (int64_t plane = 0; plane < std::ssize(planes); ++plane)
      interleaved.push_back(plane * lanes + lane);
  Value result = planes.size() == 1 ? b.resize(planes.front(), bits)
                                    : b.regroup(b.pick(b.concatenate(planes), interleaved), bits);
  return b.bitcast(result, getElementTypeOrSelf(lookup.getType()));
}

void extractThroughMemory(Value vector) {
  Operation *source = vector.getDefiningOp();
  Builder b(&source->getParentOfType<LLVM::LLVMFuncOp>().front().front());
  Type pointer = LLVM::LLVMPointerType::get(b.getContext()), element = getElementTypeOrSelf(vector);
  Value slot = LLVM::AllocaOp::create(b, pointer, vector.getType(), b.integer(b.getI32Type(), 1));
  b.setInsertionPointAfter(source);
  LLVM::StoreOp::create(b, vector, slot);
  // Keeps LLVM from forwarding the store.
  b.assembly("", "r,~{memory}", Type(), slot, /*hasEffects=*/true);
  for (Operation *user : vector.getUsers()) {
    if (auto extract = dyn_cast<vector::ExtractOp>(user)) {
      b.setInsertionPoint(extract);
      Value position = b.integer(b.getI32Type(), extract.getStaticPosition().front());
      Value address = LLVM::GEPOp::create(b, pointer, element, slot, position);
      extract.replaceAllUsesWith(LLVM::LoadOp::create(b, element, address).getResult());
    }
  }
}

Value extendHalf(Builder &b, Value value) {
  Value words = inRegister(b, b.broadcast(b.asBits(value), 8), 'v');
  Value halves = b.bitcast(b.slice(words, 0, 4), b.getF16Type());
  return b.lane(LLVM::FPExtOp::create(b, Builder::withLanes(b.getF32Type(), 4), halves), 0);
}

Value convertThroughHalves(Builder &b, LookupOp lookup, ArrayRef<CodeFormat> formats) {
  std::optional<Conversion> conversion =
      findFloatConversion(formats, floatEntries(lookup.getTable()));
  if (!conversion || conversion->scale != 1 || getElementTypeOrSelf(lookup.getType()).isInteger(32))
    return {};
  Value halves = bitsOf(conversion->format) == 8
                     ? halvesOfFloat8(b, lookup.getCodes(), conversion->format)
                     : halvesOfFloat6(b, lookup.getCodes(), conversion->format);
  Value values = LLVM::FPExtOp::create(b, Builder::shapedLike(b.getF32Type(), halves),
                                       b.bitcast(halves, b.getF16Type()));
  int missingBias = 16 - (1 << (exponentBitsOf(conversion->format) - 1));
  if (missingBias != 0)
    values = b.binary<arith::MulFOp>(values, b.real(b.getF32Type(), std::ldexp(1, missingBias)));
  return b.bitcast(elementBits(lookup.getType()) == 16 ? b.topHalves(values) : values,
                   getElementTypeOrSelf(lookup.getType()));
}

Value roundToBFloatNatively(Builder &b, Value value) {
  constexpr int64_t kSubnormalClass = 1 << 5;
  Type bf16 = b.getBF16Type();
  Value subnormal = b.integer(Builder::withLanes(b.getI1Type(), 16), 0);
  SmallVector<Value> parts, rounded;
  for (unsigned lane = 0; lane < laneCount(value.getType()); lane += 16) {
    parts.push_back(b.slice(value, lane, 16));
    subnormal = b.bitOr(b.intrinsic("llvm.x86.avx512.fpclass.ps.512", subnormal.getType(),
                                    {parts.back(), b.integer(b.getI32Type(), kSubnormalClass)}),
                        subnormal);
  }
  for (size_t part = 0; part < parts.size(); part += 2)
    rounded.push_back(
        b.asBits(part + 1 < parts.size()
                     ? b.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512",
                                   Builder::withLanes(bf16, 32), {parts[part + 1], parts[part]})
                     : b.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512",
                                   Builder::withLanes(bf16, 16), parts[part])));
  Value fast = b.concatenate(rounded);

  // The instruction flushes subnormals, so a vector that has one takes the long way.
  Value any = b.compare(Builder::Predicate::ne, b.regroup(subnormal, 16), 0);
  Value unlikely = LLVM::ExpectOp::create(b, any, b.integer(b.getI1Type(), 0));
  auto slowly = [&]() -> SmallVector<Value> { return {b.asBits(roundToBFloat(b, value))}; };
  return b.bitcast(b.valuesIf(unlikely, fast, slowly).front(), bf16);
}

} // namespace fly
