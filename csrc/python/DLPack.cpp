#include "python/DLPack.h"

#include "Runtime/Error.h"
#include "python/Binding.h"

namespace fly {
namespace {

const runtime::ScalarType &typeOf(const dlpack::Tensor &tensor) {
  struct Row {
    int code, bits, lanes;
    std::string_view name;
  };
  constexpr Row kRows[] = {{0, 1, 1, "bool"},
                           {1, 1, 1, "bool"},
                           {4, 16, 1, "bfloat16"},
                           {6, 8, 1, "bool"},
                           {10, 8, 1, "float8_e4m3fn"},
                           {11, 8, 1, "float8_e4m3fnuz"},
                           {12, 8, 1, "float8_e5m2"},
                           {13, 8, 1, "float8_e5m2fnuz"},
                           {14, 8, 1, "float8_e8m0fnu"},
                           {17, 4, 2, "float4_e2m1fn_x2"}};
  constexpr const char *kFamilies[] = {"int", "uint", "float"};
  std::string name;
  if (tensor.code < std::size(kFamilies) && tensor.lanes == 1)
    name = kFamilies[tensor.code] + std::to_string(tensor.bits);
  for (const Row &row : kRows)
    if (row.code == tensor.code && row.bits == tensor.bits && row.lanes == tensor.lanes)
      name = row.name;
  for (const runtime::ScalarType &type : runtime::ScalarType::all())
    if (type.name == name)
      return type;
  throw py::type_error(runtime::concatenate("DLPack type code ", int(tensor.code), " of ",
                                            int(tensor.bits), " bits is not supported"));
}

/// The layout, DLPack's device type and number, and whether it may be written.
std::tuple<Layout, int, int, bool> read(const py::capsule &capsule) {
  std::string_view name = capsule.name() ? capsule.name() : "";
  const auto *versioned =
      name == "dltensor_versioned" ? capsule.get_pointer<dlpack::VersionedTensor>() : nullptr;
  if (versioned ? versioned->major != 1 : name != "dltensor")
    throw py::type_error("expected an unused capsule of DLPack 0 or 1");
  const auto &tensor = versioned ? versioned->tensor : *capsule.get_pointer<dlpack::Tensor>();
  Layout layout = {reinterpret_cast<uintptr_t>(tensor.data) + tensor.byteOffset,
                   &typeOf(tensor),
                   {tensor.sizes, tensor.sizes + tensor.rank},
                   std::vector<int64_t>(tensor.rank)};
  int64_t rowMajor = 1;
  for (int32_t dim = tensor.rank; dim-- > 0; rowMajor *= tensor.strides ? 1 : tensor.sizes[dim])
    layout.strides[dim] = tensor.strides ? tensor.strides[dim] : rowMajor;
  return {layout, tensor.deviceType, tensor.deviceId,
          !versioned || !(versioned->flags & dlpack::kReadOnlyOrCopied)};
}

} // namespace

void bindDLPack(py::module_ &module) { module.def("read_dlpack", &read); }

} // namespace fly
