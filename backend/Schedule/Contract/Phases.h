// A large product may take several launches of the same contracts, which share a workspace:
//
//   group     sorts the batches that share their weights into panels
//   stage     writes the activations as the matrix unit reads them, so a block only has to copy
//   multiply  runs the main loop, perhaps on one of several splits of the terms
//   finish    adds the splits' sums in a fixed order, and runs the epilogue
//
// Each is compiled and cached by itself. So what they must agree on is settled here, and does not
// depend on a blocking.
#pragma once

#include "Dialect/Fly.h"
#include "Support/DType.h"
#include "Target/Machine.h"

namespace fly {

struct Phases {
  /// A tensor of the workspace. It has some elements for each panel, for each column and besides.
  struct Buffer {
    const DType *dtype;
    int64_t forPanel = 0, forColumn = 0, besides = 0;
    auto operator<=>(const Buffer &) const = default;
  };

  /// Of one contract.
  struct Section {
    /// The columns that a block takes; and the terms that are staged together, or 0.
    int64_t panel = 0, tile = 0;
    /// The panels are the columns and this many, over `panel`.
    int64_t emptySlots = 0;
    std::vector<Buffer> workspace;
    auto operator<=>(const Section &) const = default;
  };

  /// Empty if the product takes one launch.
  std::vector<Section> sections;
  int64_t splits = 1, streams = 0;
  /// Then the batches count as columns.
  bool isGrouped = false;

  SmallVector<Phase> launches() const;
  explicit operator bool() const { return !sections.empty(); }
  auto operator<=>(const Phases &) const = default;
};

/// None unless they should beat one launch; or, `againstVendor`, one decode and the vendor's
/// product. It leaves the kernel unfit for use.
Phases choosePhases(KernelOp kernel, const Machine &machine, bool againstVendor);

/// Makes the kernel one of the launches. It then takes each section's workspace after its tensors.
void assignPhase(KernelOp kernel, const Phases &phases, Phase phase);

} // namespace fly
