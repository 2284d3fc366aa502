// A kernel with products or attention is right at any size, but at some its parts are faster.
#pragma once

#include "Import/Specialization.h"
#include "Target/Machine.h"

#include <variant>

namespace fly {

/// A fused product decodes its weights again for every few dozen activations. With many it is
/// faster to decode them once, into scratch, and to call the vendor's matrix product.
bool prefersUnfused(const KernelInterface::Product &product, const Specialization &specialization,
                    const Machine &machine);

/// Every block of a GPU normalises its activations anew, which pays only for a few.
bool prefersStoredActivations(const Specialization &specialization, const Machine &machine);

bool hasSchedule(const KernelInterface::Attention &attention, const Machine &machine);

/// A kernel, in steps. Buffers are numbered: first the kernel's inputs, and then the new tensors of
/// each step.
struct Cut {
  /// Leaves the products to the vendor.
  static Cut aroundProducts(graph::KernelOp kernel);
  /// None unless working out the activations takes a reduction.
  static std::optional<Cut> afterActivations(graph::KernelOp kernel);
  /// Attention to each part of the keys, and then the parts' mean.
  static Cut keysInParts(graph::KernelOp kernel, int64_t parts);
  /// Attention as maps and reductions, which any machine can schedule.
  static Cut aroundScores(graph::KernelOp kernel);

  /// A kernel that takes all the size symbols and integers of the whole.
  struct Part {
    std::string description;
    KernelInterface interface;
    SmallVector<size_t> inputs;
  };

  /// The vendor's product of two matrices, and perhaps a bias. Its result is row-major.
  struct Multiply {
    KernelInterface::Output result;
    SmallVector<size_t, 3> inputs;
  };

  using Step = std::variant<Part, Multiply>;

  std::vector<Step> steps;
  SmallVector<size_t> outputs;
};

} // namespace fly
