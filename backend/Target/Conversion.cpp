#include "Target/Conversion.h"

#include "Dialect/Builder.h"

namespace fly {
namespace {

const llvm::fltSemantics *semanticsOf(CodeFormat format) {
  const std::array semantics = {static_cast<const llvm::fltSemantics *>(nullptr),
                                &APFloat::Float4E2M1FN(),
                                &APFloat::Float6E2M3FN(),
                                &APFloat::Float6E3M2FN(),
                                &APFloat::Float8E4M3FN(),
                                &APFloat::Float8E5M2(),
                                &APFloat::Float8E4M3FNUZ(),
                                &APFloat::Float8E5M2FNUZ()};
  return semantics[static_cast<size_t>(format)];
}

bool isSame(double first, double second) {
  return std::isnan(first) ? std::isnan(second)
                           : first == second && std::signbit(first) == std::signbit(second);
}

} // namespace

unsigned bitsOf(CodeFormat format) {
  return format == CodeFormat::Byte ? 8 : APFloat::getSizeInBits(*semanticsOf(format));
}

unsigned exponentBitsOf(CodeFormat format) {
  return bitsOf(format) - APFloat::semanticsPrecision(*semanticsOf(format));
}

double valueOf(CodeFormat format, uint32_t code) {
  if (format == CodeFormat::Byte)
    return code;
  return APFloat(*semanticsOf(format), APInt(bitsOf(format), code)).convertToDouble();
}

std::optional<Conversion> findConversion(ArrayRef<CodeFormat> formats, ArrayRef<double> table) {
  // No value then leaves float32's normal range.
  constexpr int kMaxExponent = 64;
  for (CodeFormat format : formats) {
    if (table.size() < 2 || table.size() > size_t(1) << bitsOf(format))
      continue;
    int exponent = 0;
    double scale = table[1] / valueOf(format, 1);
    if (std::frexp(scale, &exponent) == 0.5 && std::abs(exponent) < kMaxExponent &&
        llvm::all_of(llvm::enumerate(table), [&](auto entry) {
          return isSame(entry.value(), valueOf(format, entry.index()) * scale);
        }))
      return Conversion{format, scale};
  }
  return std::nullopt;
}

std::optional<Conversion> findFloatConversion(ArrayRef<CodeFormat> formats,
                                              ArrayRef<double> table) {
  auto isWhole = [&](CodeFormat format) {
    return format != CodeFormat::Byte && table.size() == size_t(1) << bitsOf(format);
  };
  return findConversion(llvm::filter_to_vector(formats, isWhole), table);
}

SmallVector<double> floatEntries(Value table) {
  unsigned bits = elementBits(table.getType());
  std::optional<SmallVector<APInt>> entries = constantBits(table);
  if (!entries || (bits != 16 && bits != 32))
    return {};
  return llvm::map_to_vector(*entries, [&](const APInt &entry) -> double {
    return entry.zext(32).shl(32 - bits).bitsToFloat();
  });
}

} // namespace fly
