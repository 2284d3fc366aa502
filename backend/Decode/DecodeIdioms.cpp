// Short instruction sequences that can stand for a constant table. Each proposes its parameters
// from a few entries and is then run on every code: it is used only if it gives the very same bits.
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

using Table = ArrayRef<uint32_t>;

float asFloat(uint32_t bits) { return llvm::bit_cast<float>(bits); }
uint32_t asBits(float value) { return llvm::bit_cast<uint32_t>(value); }

bool reproduces(Table table, function_ref<uint32_t(uint32_t)> entryOf) {
  return llvm::all_of(llvm::enumerate(table),
                      [&](auto entry) { return entryOf(entry.index()) == entry.value(); });
}

/// Evenly spaced integers.
Value asIntegerRamp(Builder &b, Table table, Value codes) {
  uint32_t step = table[1] - table[0];
  if (!reproduces(table, [&](uint32_t code) { return table[0] + code * step; }))
    return {};
  return b.add(b.mul(codes, step), table[0]);
}

/// Evenly spaced floats. Under the exponent of 2^23 a code is its own value, with no conversion.
/// Signed codes count up once their top bit is flipped.
Value asMagicExponent(Builder &b, Table table, Value codes) {
  constexpr float kMagic = 0x1p23F;
  for (uint32_t flip : {0U, static_cast<uint32_t>(table.size() / 2)}) {
    float step = asFloat(table[flip ^ 1]) - asFloat(table[flip]);
    float zero = kMagic - asFloat(table[flip]) / step;
    if (!reproduces(table, [&](uint32_t code) {
          return asBits((asFloat((asBits(kMagic) | flip) ^ code) - zero) * step);
        }))
      continue;
    Type f32 = b.getF32Type();
    Value raised = flip ? b.bitXor(codes, asBits(kMagic) | flip) : b.bitOr(codes, asBits(kMagic));
    Value centred = b.binary<arith::SubFOp>(b.bitcast(raised, f32), b.real(f32, zero));
    return b.asBits(b.binary<arith::MulFOp>(centred, b.real(f32, step)));
  }
  return {};
}

/// A small sign-and-magnitude float. Its bits move to the bottom of a float32's exponent, where
/// subnormals line up too, and one multiplication corrects the bias.
Value asMovedBits(Builder &b, Table table, Value codes) {
  uint32_t signBit = table.size() / 2, toSign = 31 - llvm::Log2_32(signBit);
  for (uint32_t shift = 23 - llvm::Log2_32(signBit); shift <= 23; ++shift) {
    auto scale = static_cast<float>(static_cast<double>(asFloat(table[1])) / asFloat(1U << shift));
    if (!reproduces(table, [&](uint32_t code) {
          return asBits(asFloat((code & (signBit - 1)) << shift | (code & signBit) << toSign) *
                        scale);
        }))
      continue;
    Value magnitude = b.shiftLeft(b.bitAnd(codes, signBit - 1), shift);
    Value moved = b.bitOr(magnitude, b.shiftLeft(b.bitAnd(codes, signBit), toSign));
    Type f32 = b.getF32Type();
    return b.asBits(b.binary<arith::MulFOp>(b.bitcast(moved, f32), b.real(f32, scale)));
  }
  return {};
}

void rewrite(LookupOp lookup) {
  std::optional<SmallVector<APInt>> entries = constantBits(lookup.getTable());
  unsigned bits = elementBits(lookup.getType());
  if (!entries || bits < 16 || bits > 32 || entries->size() < 2 ||
      !llvm::isPowerOf2_64(entries->size()))
    return;
  // The top half of a float32 is a bfloat16, so 16-bit entries get the same sequences.
  auto table = llvm::map_to_vector(*entries, [&](const APInt &entry) {
    return static_cast<uint32_t>(entry.getZExtValue() << (32 - bits));
  });
  Builder b(lookup);
  Value codes = b.resize(lookup.getCodes(), 32);
  for (auto *idiom : {asIntegerRamp, asMagicExponent, asMovedBits}) {
    if (Value result = idiom(b, table, codes)) {
      result = b.resize(b.shiftRight(result, 32 - bits), bits);
      lookup.replaceAllUsesWith(b.bitcast(result, getElementTypeOrSelf(lookup.getType())));
      return;
    }
  }
}

} // namespace

void applyDecodeIdioms(KernelOp kernel, const Machine &machine) {
  // A CPU permutes whole vectors faster than this, and may be slow to multiply subnormals.
  if (!machine.isGpu())
    return;
  kernel.walk([&](LookupOp lookup) {
    if (!lookup.getAcrossWave() &&
        !findConversion(machine.conversions, floatEntries(lookup.getTable())))
      rewrite(lookup);
  });
  cleanUp(kernel);
}

} // namespace fly
