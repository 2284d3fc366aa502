// torch.ops.fly.linear and its kin. Each is a plain-PyTorch function that goes through the
// compiler.
#include "ops/Autograd.h"
#include "ops/DirectCall.h"

namespace fly {
namespace {

using Parts = std::vector<Tensor>;
using Shape = std::optional<std::vector<int64_t>>;
using Mode = std::optional<std::string>;
using torch::headeronly::ScalarType;

constexpr std::string_view kDequantize = "dequantize", kQuantize = "quantize", kLinear = "linear",
                           kMoeLinear = "moe_linear", kTransposedLinear = "_transposed_linear";

Tensor unpack(const Tensor &packed, int64_t bits, bool isSigned, bool msbFirst,
              std::optional<int64_t> count) {
  return DirectCall::run("unpack", packed, bits, isSigned, msbFirst, count).front();
}

Tensor pack(const Tensor &values, int64_t bits, bool isSigned, bool msbFirst) {
  return DirectCall::run("pack", values, bits, isSigned, msbFirst).front();
}

Tensor dequantize(const Parts &parts, const std::string &format, ScalarType dtype,
                  const Shape &shape) {
  return DirectCall::run(kDequantize, parts, format, dtype, shape).front();
}

Parts quantize(const Tensor &weight, const std::string &format) {
  return DirectCall::run(kQuantize, weight, format);
}

Tensor linear(const Tensor &x, const Parts &parts, const std::string &format,
              const std::optional<Tensor> &bias, const Shape &shape, const Mode &activations) {
  return DirectCall::run(kLinear, x, parts, format, bias, shape, activations).front();
}

Tensor moeLinear(const Tensor &x, const Parts &parts, const std::string &format,
                 const Tensor &expertIds, const std::optional<Tensor> &bias, const Shape &shape,
                 const Mode &activations) {
  return DirectCall::run(kMoeLinear, x, parts, format, expertIds, bias, shape, activations).front();
}

Tensor transposedLinear(const Tensor &x, const Parts &parts, const std::string &format,
                        const std::optional<Tensor> &expertIds, const Shape &shape) {
  return DirectCall::run(kTransposedLinear, x, parts, format, expertIds, shape).front();
}

Tensor embedding(const Tensor &ids, const Parts &parts, const std::string &format, ScalarType dtype,
                 const Shape &shape) {
  return DirectCall::run("_embedding", ids, parts, format, dtype, shape).front();
}

Parts quantizeRows(const Tensor &rows, const std::string &format) {
  return DirectCall::run("_quantize_rows", rows, format);
}

Tensor dequantizeRows(const Parts &parts, const std::string &format, ScalarType dtype,
                      int64_t width) {
  return DirectCall::run("_dequantize_rows", parts, format, dtype, width).front();
}

} // namespace

// Exported programs name these, so a schema can only gain arguments that have defaults.
STABLE_TORCH_LIBRARY(fly, library) {
  library.def("unpack(Tensor packed, int bits, bool signed=False, bool msb_first=False,"
              " SymInt? count=None) -> Tensor");
  library.def("pack(Tensor values, int bits, bool signed=False, bool msb_first=False) -> Tensor");
  library.def(
      "dequantize(Tensor[] parts, str format, ScalarType dtype, int[]? shape=None) -> Tensor");
  library.def("quantize(Tensor weight, str format) -> Tensor[]");
  library.def("linear(Tensor x, Tensor[] parts, str format, Tensor? bias=None,"
              " int[]? shape=None, str? activations=None) -> Tensor");
  library.def("moe_linear(Tensor x, Tensor[] parts, str format, Tensor expert_ids,"
              " Tensor? bias=None, int[]? shape=None, str? activations=None) -> Tensor");
  // `linear`, for a caller who knows that no derivative is wanted.
  library.def("_forward_linear(Tensor x, Tensor[] parts, str format, Tensor? bias,"
              " int[]? shape, str? activations=None) -> Tensor");
  library.def("_transposed_linear(Tensor x, Tensor[] parts, str format, Tensor? expert_ids,"
              " int[]? shape) -> Tensor");
  library.def("_embedding(Tensor ids, Tensor[] parts, str format, ScalarType dtype,"
              " int[]? shape) -> Tensor");
  library.def("_quantize_rows(Tensor rows, str format) -> Tensor[]");
  library.def(
      "_dequantize_rows(Tensor[] parts, str format, ScalarType dtype, int width) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fly, CompositeExplicitAutograd, library) {
  library.impl("unpack", TORCH_BOX(&unpack));
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("moe_linear", TORCH_BOX(&moeLinear));
  library.impl("_forward_linear", TORCH_BOX(&linear));
  library.impl("_transposed_linear", TORCH_BOX(&transposedLinear));
  library.impl("_embedding", TORCH_BOX(&embedding));
  library.impl("_quantize_rows", TORCH_BOX(&quantizeRows));
  library.impl("_dequantize_rows", TORCH_BOX(&dequantizeRows));
}

STABLE_TORCH_LIBRARY_IMPL(fly, Autograd, library) {
  library.impl("dequantize", TORCH_BOX((&Autograd<kDequantize, dequantize>::kernel)));
  library.impl("quantize", TORCH_BOX((&Autograd<kQuantize, quantize>::kernel)));
  library.impl("linear", TORCH_BOX((&Autograd<kLinear, linear>::kernel)));
  library.impl("moe_linear", TORCH_BOX((&Autograd<kMoeLinear, moeLinear>::kernel)));
  library.impl("_transposed_linear",
               TORCH_BOX((&Autograd<kTransposedLinear, transposedLinear>::kernel)));
}

} // namespace fly
