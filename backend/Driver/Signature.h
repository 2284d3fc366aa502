#pragma once

#include "Dialect/Fly.h"
#include "Support/SizeFormula.h"
#include "Support/TensorView.h"

namespace fly {

/// What a kernel takes, for callers that bring their own arguments.
struct Signature {
  struct Tensor {
    const DType *dtype;
    SmallVector<SizeFormula, 4> sizes, strides;
    unsigned alignment;
    bool written;
  };

  std::string name;
  SmallVector<Tensor, 4> tensors;
  size_t symbolCount = 0;
  size_t integerCount = 0;
  bool wide = false;

  static Signature of(KernelOp kernel);

  /// The size symbols and then the integers of a call, or an `Error` if it does not fit. A view
  /// with no dtype is a bare address. `numbers` may leave out the symbols if the tensors show them.
  SmallVector<int64_t> bind(ArrayRef<TensorView> views, ArrayRef<int64_t> numbers) const;
};

} // namespace fly
