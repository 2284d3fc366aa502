// A large product may take up to three launches of the same contracts, which share a workspace:
//
//   stage     writes the activations as the matrix unit reads them, so a block only has to copy
//   multiply  runs the main loop, perhaps on one of several splits of the terms
//   finish    adds the splits' sums in a fixed order, and runs the epilogue
//
// Each is compiled and cached by itself. So what they must agree on is settled here, and does not
// depend on a blocking.
#pragma once

#include "Dialect/Fly.h"
#include "Target/Machine.h"

namespace fly {

struct Phases {
  /// The workspace of one contract.
  struct Section {
    /// The columns and the terms that are staged together, and the elements that a column takes.
    int64_t panel, tile, stagedDepth;
    /// Of one column, through all splits.
    int64_t sums;
    auto operator<=>(const Section &) const = default;
  };

  /// Empty if the product takes one launch.
  std::vector<Section> sections;
  int64_t splits = 1;

  SmallVector<Phase> launches() const;
  explicit operator bool() const { return !sections.empty(); }
  auto operator<=>(const Phases &) const = default;
};

/// None unless they should beat one launch; or, `againstVendor`, one decode and the vendor's
/// product. It leaves the kernel unfit for use.
Phases choosePhases(KernelOp kernel, const Machine &machine, bool againstVendor);

/// Makes the kernel one of the launches. It then takes each section's workspace after its tensors:
/// the staged activations, and the sums if there are splits.
void assignPhase(KernelOp kernel, const Phases &phases, Phase phase);

} // namespace fly
