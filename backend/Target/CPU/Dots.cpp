// The x86vector and arm_neon dialects have only a few of these, so all are intrinsics by name.
#include "Target/CPU/Dots.h"

namespace fly {

struct Dots::Row {
  StringLiteral feature, intrinsic;
  /// Of each operand.
  unsigned bytes;
  bool isFirstSigned = false, isSecondSigned = true;
  unsigned operandBits = 8, sumBits = 32;
  /// Whether it takes the sums as its first argument.
  bool accumulates = true, squares = false;
};

namespace {

using Row = Dots::Row;

constexpr Row pairsOfBytes(StringLiteral feature, StringLiteral intrinsic, unsigned bytes) {
  return {.feature = feature,
          .intrinsic = intrinsic,
          .bytes = bytes,
          .sumBits = 16,
          .accumulates = false};
}

constexpr Row pairsOfWords(StringLiteral feature, StringLiteral intrinsic, unsigned bytes) {
  return {.feature = feature,
          .intrinsic = intrinsic,
          .bytes = bytes,
          .isFirstSigned = true,
          .operandBits = 16,
          .accumulates = false};
}

// clang-format off
constexpr Row kX86Rows[] = {
    {"avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 64},
    {"avx512vnni", "llvm.x86.avx512.vpdpbusd.256", 32},
    {"avx512vnni", "llvm.x86.avx512.vpdpbusd.128", 16},
    {"avxvnni", "llvm.x86.avx512.vpdpbusd.256", 32},
    {"avxvnni", "llvm.x86.avx512.vpdpbusd.128", 16},
    pairsOfBytes("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", 64),
    pairsOfBytes("avx2", "llvm.x86.avx2.pmadd.ub.sw", 32),
    pairsOfBytes("avx2", "llvm.x86.ssse3.pmadd.ub.sw.128", 16),
    pairsOfWords("avx512bw", "llvm.x86.avx512.pmaddw.d.512", 64),
    pairsOfWords("avx2", "llvm.x86.avx2.pmadd.wd", 32),
    pairsOfWords("avx2", "llvm.x86.sse2.pmadd.wd", 16),
};

constexpr Row kAArch64Rows[] = {
    {"dotprod", "llvm.aarch64.neon.sdot", 16, /*isFirstSigned=*/true},
    {.feature = "dotprod", .intrinsic = "llvm.aarch64.neon.udot", .bytes = 16,
     .isSecondSigned = false},
    {.feature = "i8mm", .intrinsic = "llvm.aarch64.neon.smmla", .bytes = 16, .isFirstSigned = true,
     .squares = true},
    {.feature = "i8mm", .intrinsic = "llvm.aarch64.neon.ummla", .bytes = 16,
     .isSecondSigned = false, .squares = true},
};
// clang-format on

Value call(Builder &b, const Row &row, Value first, Value second, Value sums) {
  if (row.accumulates)
    return b.intrinsic(row.intrinsic, sums.getType(), {sums, first, second});
  return b.add(sums, b.intrinsic(row.intrinsic, sums.getType(), {first, second}));
}

} // namespace

Dots::Dots(const llvm::Triple &triple, HasFeature has) {
  ArrayRef<Row> all = triple.isX86()       ? ArrayRef(kX86Rows)
                      : triple.isAArch64() ? ArrayRef(kAArch64Rows)
                                           : ArrayRef<Row>();
  for (const Row &row : all)
    if (has(row.feature))
      rows.push_back(&row);
}

void Dots::describe(Machine &machine) const {
  if (rows.empty())
    return;
  const Row &best = *rows.front();
  machine.dotBytes = best.bytes;
  machine.dotsMixedSigns = best.isFirstSigned != best.isSecondSigned;
  machine.dotsPairs = best.sumBits == 16;
  machine.dotsSquares = llvm::any_of(rows, [](const Row *row) { return row->squares; });
}

/// It `swaps` if the activations are its first operand.
const Row *Dots::find(DotOp dot, unsigned sumBits, bool &swaps) const {
  Type operands = dot.getWeights().getType();
  for (const Row *row : rows) {
    if (8 * row->bytes != totalBits(operands) || row->operandBits != elementBits(operands) ||
        row->sumBits != sumBits || row->squares != dot.getSquares())
      continue;
    auto takes = [&](ArrayRef<int64_t> first, ArrayRef<int64_t> second) {
      return dot.readsAs(first, row->isFirstSigned) && dot.readsAs(second, row->isSecondSigned);
    };
    swaps = !takes(dot.getWeightRange(), dot.getActivationRange());
    if (!swaps || (!row->squares && takes(dot.getActivationRange(), dot.getWeightRange())))
      return row;
  }
  return nullptr;
}

Value Dots::lower(Builder &b, DotOp dot) const {
  bool swaps = false;
  Value sums = dot.getSums();
  const Row *whole = find(dot, elementBits(sums.getType()), swaps);
  const Row *row = whole ? whole : find(dot, 16, swaps);
  if (!row)
    return {};
  Value first = dot.getWeights(), second = dot.getActivations();
  if (swaps)
    std::swap(first, second);
  if (whole)
    return call(b, *row, first, second, sums);

  // A pair of products of 255 would saturate. Those of 127 and of 128 both fit, whatever the sign.
  const Row *widening = *llvm::find_if(
      rows, [&](const Row *each) { return each->operandBits == 16 && each->bytes == row->bytes; });
  Value none = b.zeros(Builder::withLanes(b.getI16Type(), row->bytes / 2));
  for (int64_t mask : {0x7F, 0x80})
    sums = call(b, *widening, call(b, *row, b.bitAnd(first, mask), second, none),
                b.integer(none.getType(), 1), sums);
  return sums;
}

} // namespace fly
