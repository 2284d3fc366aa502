// A fused product decodes its weights again for every few dozen activations. Past some batch it is
// faster to decode them once, into scratch, and to call the vendor's matrix product.
#pragma once

#include "Import/Specialization.h"
#include "Target/Machine.h"

namespace fly {

bool prefersUnfused(const RegionGraph &region, const Specialization &specialization,
                    const Machine &machine);

struct RegionPart {
  RegionGraph region;
  /// Where its inputs are among those of the whole. One past the last is the product.
  SmallVector<size_t> inputs;
};

/// A region, cut before and after its product.
struct UnfusedProduct {
  explicit UnfusedProduct(const RegionGraph &region);

  RegionPart decode;
  /// None if the product is the region's result.
  std::optional<RegionPart> epilogue;
  /// Where the product's operands are among the region's inputs; none for the weights.
  SmallVector<std::optional<size_t>, 3> operands;
};

} // namespace fly
