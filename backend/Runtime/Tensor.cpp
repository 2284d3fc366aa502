#include "Runtime/Tensor.h"

#include "Runtime/Error.h"

namespace fly::runtime {

std::span<const ScalarType> ScalarType::all() {
  static constexpr ScalarType kAll[] = {
      {"bool", 1},
      {"uint8", 1},
      {"uint16", 2},
      {"uint32", 4},
      {"uint64", 8},
      {"int8", 1},
      {"int16", 2},
      {"int32", 4},
      {"int64", 8},
      {"float16", 2},
      {"bfloat16", 2},
      {"float32", 4},
      {"float64", 8},
      {"float8_e4m3fn", 1},
      {"float8_e4m3fnuz", 1},
      {"float8_e5m2", 1},
      {"float8_e5m2fnuz", 1},
      {"float8_e8m0fnu", 1},
      {"float4_e2m1fn_x2", 1},
  };
  return kAll;
}

const ScalarType &ScalarType::named(std::string_view name) {
  for (const ScalarType &type : all())
    if (type.name == name)
      return type;
  refuse("dtype ", name, " is not supported");
}

std::string describe(const ScalarType &type, Integers sizes) {
  std::string list;
  for (int64_t size : sizes)
    list += (list.empty() ? "" : ", ") + std::to_string(size);
  return concatenate(type.name, "[", list, "]");
}

} // namespace fly::runtime
