// The direct ops' kernels at the Autograd key.
//
// The stable ABI can neither record a derivative nor go on below that key, so both are left to
// Python, which is slow to enter. A call that needs neither runs here instead.
#pragma once

#include "ops/Torch.h"

namespace fly {

/// Whether any tensor needs a derivative, or a dispatch mode or a transform must see the call.
bool needsPython(const std::vector<Tensor> &tensors);

inline void collect(std::vector<Tensor> &tensors, const Tensor &tensor) {
  tensors.push_back(tensor);
}

inline void collect(std::vector<Tensor> &tensors, const std::optional<Tensor> &tensor) {
  if (tensor)
    tensors.push_back(*tensor);
}

inline void collect(std::vector<Tensor> &tensors, const std::vector<Tensor> &list) {
  tensors.insert(tensors.end(), list.begin(), list.end());
}

template <typename Other>
void collect(std::vector<Tensor> & /*tensors*/, const Other & /*other*/) {}

template <const std::string_view &Op, auto Kernel>
struct Autograd;

template <const std::string_view &Op, typename Result, typename... Arguments,
          Result (*Kernel)(Arguments...)>
struct Autograd<Op, Kernel> {
  static Result kernel(Arguments... arguments) {
    std::vector<Tensor> tensors;
    tensors.reserve(8);
    (collect(tensors, arguments), ...);
    if (!needsPython(tensors))
      return Kernel(arguments...);
    StableIValue stack[] = {from(arguments)...};
    callPython("fly_autograd", Op, stack);
    return to<Result>(stack[0]);
  }
};

} // namespace fly
