// The numbers that lie end to end in an instruction's registers.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace fly::simulator {

struct Element {
  /// By its name in PTX. AMD's own types end in "fnuz".
  static const Element &named(std::string_view name);

  float at(const uint32_t *words, uint32_t position) const;

  uint32_t bits;
  bool isInteger;
  /// By code.
  std::vector<float> values;
};

/// A register of sums, as an instruction with such elements adds to it.
class Sum {
public:
  Sum(const Element &element, uint32_t bits) : isInteger(element.isInteger), bits(bits) {}
  void add(float product);

  bool isInteger;
  uint32_t bits;
};

} // namespace fly::simulator
