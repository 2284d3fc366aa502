#include "Elements.h"

#include "llvm/ADT/APFloat.h"

#include <map>

namespace fly::simulator {
namespace {

using llvm::APFloat;

Element floats(const llvm::fltSemantics &semantics) {
  Element element = {APFloat::getSizeInBits(semantics), false, {}};
  for (uint32_t code = 0; code < 1U << element.bits; ++code)
    element.values.push_back(APFloat(semantics, llvm::APInt(element.bits, code)).convertToFloat());
  return element;
}

Element bytes(bool isSigned) {
  Element element = {8, true, {}};
  for (int code = 0; code < 256; ++code)
    element.values.push_back(static_cast<float>(isSigned && code > 127 ? code - 256 : code));
  return element;
}

} // namespace

const Element &Element::named(std::string_view name) {
  static const std::map<std::string_view, Element> kElements = {
      {"s8", bytes(true)},
      {"u8", bytes(false)},
      {"f16", floats(APFloat::IEEEhalf())},
      {"bf16", floats(APFloat::BFloat())},
      {"e4m3", floats(APFloat::Float8E4M3FN())},
      {"e5m2", floats(APFloat::Float8E5M2())},
      {"e4m3fnuz", floats(APFloat::Float8E4M3FNUZ())},
      {"e5m2fnuz", floats(APFloat::Float8E5M2FNUZ())},
      {"e2m3", floats(APFloat::Float6E2M3FN())},
      {"e3m2", floats(APFloat::Float6E3M2FN())},
      {"e2m1", floats(APFloat::Float4E2M1FN())},
  };
  return kElements.at(name);
}

float Element::at(const uint32_t *words, uint32_t position) const {
  uint32_t first = position * bits, shift = first % 32, code = words[first / 32] >> shift;
  if (shift + bits > 32)
    code |= words[first / 32 + 1] << (32 - shift);
  return values[code & (values.size() - 1)];
}

void Sum::add(float product) {
  bits = isInteger ? bits + static_cast<uint32_t>(static_cast<int32_t>(product))
                   : llvm::bit_cast<uint32_t>(llvm::bit_cast<float>(bits) + product);
}

} // namespace fly::simulator
