// From a region and one call of it to a launch plan, and the guards under which other calls can
// share it.
#pragma once

#include "Driver/UnfusedProduct.h"
#include "Runtime/Regions.h"

namespace fly {

/// A region or a part of one, which becomes one kernel for each specialisation.
struct Fused {
  explicit Fused(RegionGraph graph) : region(std::move(graph)), specializer(region) {}

  const RegionGraph region;
  Specializer specializer;
};

struct KnownRegion {
  explicit KnownRegion(RegionGraph graph);

  Fused whole;
  /// If the region has a product.
  std::optional<UnfusedProduct> parts;
  std::optional<Fused> decode, epilogue;
};

/// What a call runs. Two calls with equal choices share a plan.
struct Choice {
  /// None if the outputs are empty.
  std::optional<Specialization> whole;
  /// Only if the product is left to the framework.
  std::optional<Specialization> decode, epilogue;

  auto operator<=>(const Choice &) const = default;
};

/// If it `remembers`, the calls before this one decide whether it gets a general kernel.
Choice choose(KnownRegion &known, StringRef chip, const runtime::Example &call, bool remembers);

struct KernelRequest {
  const RegionGraph *region;
  Specialization specialization;

  bool operator==(const KernelRequest &) const = default;
};

/// Adds the kernels that it launches to `kernels`.
runtime::Plan planFor(const KnownRegion &known, const Choice &choice, runtime::Integers sizes,
                      std::vector<KernelRequest> &kernels);

} // namespace fly
