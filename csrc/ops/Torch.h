// Between torch's stable types and the runtime's.
#pragma once

#include "Interpreter.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

namespace fly {

using torch::stable::Tensor;
using torch::stable::detail::from;
using torch::stable::detail::to;

/// Null in a program with no Python.
Interpreter *interpreter();

/// Calls `library::op`, and throws what its Python kernel raised.
void callPython(std::string_view library, std::string_view op, StableIValue *stack);

struct Place {
  int32_t type, index;

  static Place of(const Tensor &tensor);
  static Place of(const runtime::Device &device);
  /// Throws unless it is a CPU or a GPU.
  std::string name() const;
  runtime::Device &device() const;

  bool operator==(const Place &) const = default;
};

const runtime::ScalarType &typeOf(torch::headeronly::ScalarType type);
runtime::Tensor layoutOf(const Tensor &tensor);

/// "hip" under a ROCm build of torch, which calls its devices "cuda" too.
std::string_view gpuRuntime();
/// Torch's thread pool, or its current stream on a GPU.
runtime::Queue queueOf(const runtime::Device &device);

Tensor allocate(Place place, const runtime::ScalarType &type, runtime::Integers sizes,
                runtime::Integers strides);
/// The offset is from the tensor's own.
Tensor viewOf(const Tensor &tensor, runtime::Integers sizes, runtime::Integers strides,
              int64_t offset);
/// Torch's own product. See `runtime::Product`.
void multiply(std::span<const Tensor> views);

} // namespace fly
