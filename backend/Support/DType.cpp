#include "Support/DType.h"

#include "Support/Error.h"

#include "mlir/AsmParser/AsmParser.h"

namespace fly {

ArrayRef<DType> DType::all() {
  static const DType kAll[] = {
      {"bool", Kind::Bool, 1, "i1"},
      {"uint8", Kind::Unsigned, 1, "ui8"},
      {"uint16", Kind::Unsigned, 2, "ui16"},
      {"uint32", Kind::Unsigned, 4, "ui32"},
      {"uint64", Kind::Unsigned, 8, "ui64"},
      {"int8", Kind::Signed, 1, "i8"},
      {"int16", Kind::Signed, 2, "i16"},
      {"int32", Kind::Signed, 4, "i32"},
      {"int64", Kind::Signed, 8, "i64"},
      {"float16", Kind::Float, 2, "f16", APFloat::IEEEhalf},
      {"bfloat16", Kind::Float, 2, "bf16", APFloat::BFloat},
      {"float32", Kind::Float, 4, "f32", APFloat::IEEEsingle},
      {"float64", Kind::Float, 8, "f64", APFloat::IEEEdouble},
      {"float8_e4m3fn", Kind::Float8, 1, "f8E4M3FN", APFloat::Float8E4M3FN},
      {"float8_e4m3fnuz", Kind::Float8, 1, "f8E4M3FNUZ", APFloat::Float8E4M3FNUZ},
      {"float8_e5m2", Kind::Float8, 1, "f8E5M2", APFloat::Float8E5M2},
      {"float8_e5m2fnuz", Kind::Float8, 1, "f8E5M2FNUZ", APFloat::Float8E5M2FNUZ},
      {"float8_e8m0fnu", Kind::Float8, 1, "f8E8M0FNU", APFloat::Float8E8M0FNU},
      {"float4_e2m1fn_x2", Kind::Packed, 1, "vector<2xf4E2M1FN>"},
  };
  return kAll;
}

const DType &DType::named(StringRef name) {
  for (const DType &dtype : all())
    if (dtype.name == name)
      return dtype;
  fail("dtype {0} is not supported", name);
}

const DType &DType::integer(bool isSigned, unsigned bytes) {
  return named(llvm::formatv("{0}int{1}", isSigned ? "" : "u", bytes * 8).str());
}

const DType *DType::ofStorage(Type storage) {
  std::string spelling = llvm::formatv("{0}", storage);
  for (const DType &dtype : all())
    if (dtype.spelling == spelling)
      return &dtype;
  return nullptr;
}

Type DType::storageType(MLIRContext *context) const { return parseType(spelling, context); }

} // namespace fly
