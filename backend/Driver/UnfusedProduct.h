// A fused product decodes its weights again for every few dozen activations. Past some batch it is
// faster to decode them once, into scratch, and to call the vendor's matrix product.
#pragma once

#include "Import/Specialization.h"
#include "Target/Machine.h"

#include <variant>

namespace fly {

bool prefersUnfused(const KernelInterface::Product &product, const Specialization &specialization,
                    const Machine &machine);

/// A kernel, cut before and after each of its products. Buffers are numbered: first the kernel's
/// inputs, and then the results of each step.
struct UnfusedProduct {
  explicit UnfusedProduct(graph::KernelOp kernel);

  /// A kernel that takes all the size symbols and integers of the whole.
  struct Part {
    std::string description;
    KernelInterface interface;
    SmallVector<size_t> inputs;
  };

  /// The vendor's product of two matrices, and perhaps a bias. Its result is row-major, and has the
  /// shape of the kernel's outputs.
  struct Multiply {
    const DType *dtype;
    SmallVector<size_t, 3> inputs;
  };

  using Step = std::variant<Part, Multiply>;

  std::vector<Step> steps;
  SmallVector<size_t> outputs;
};

} // namespace fly
