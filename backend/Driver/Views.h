#pragma once

#include "Runtime/Tensor.h"
#include "Support/TensorView.h"

namespace fly {

inline SmallVector<TensorView> viewsOf(std::span<const runtime::Tensor> tensors) {
  return llvm::map_to_vector(tensors, [](const runtime::Tensor &tensor) {
    return TensorView{tensor.data, tensor.type ? &DType::named(tensor.type->name) : nullptr,
                      tensor.sizes, tensor.strides};
  });
}

} // namespace fly
