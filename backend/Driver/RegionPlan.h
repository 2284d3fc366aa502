// From a region and one call of it to a launch plan, and the guards under which other calls can
// share it.
#pragma once

#include "Driver/Cut.h"
#include "Runtime/Regions.h"

#include <deque>

namespace fly {

/// A `graph.kernel`, which becomes one `fly.kernel` for each specialisation.
struct Fused {
  Fused(std::string description, KernelInterface interface)
      : description(std::move(description)), interface(std::move(interface)),
        specializer(this->interface) {}

  const std::string description;
  const KernelInterface interface;
  Specializer specializer;
};

/// A cut, and the kernels among its steps.
struct Division {
  explicit Division(Cut cut);

  const Cut cut;
  std::deque<Fused> parts;
};

struct KnownRegion {
  KnownRegion(StringRef description, graph::KernelOp kernel);

  Fused whole;
  /// Only if it has products.
  std::optional<Division> unfused, afterActivations;
};

/// What a call runs. Two calls with equal choices share a plan.
struct Choice {
  /// None if the outputs are empty.
  std::optional<Specialization> whole;
  /// A product's, rounded up to a power of two.
  int64_t batch = 0;
  /// Null if the kernel runs whole.
  const Division *division = nullptr;
  std::vector<Specialization> parts;

  bool leavesProducts(const KnownRegion &known) const {
    return known.unfused && division == &*known.unfused;
  }
  auto operator<=>(const Choice &) const = default;
};

/// If it `remembers`, the calls before this one decide whether it gets a general kernel.
Choice choose(KnownRegion &known, StringRef chip, const runtime::Example &call, bool remembers);

struct KernelRequest {
  const Fused *source;
  Specialization specialization;

  bool operator==(const KernelRequest &) const = default;
};

/// Adds the kernels that it launches to `kernels`.
runtime::Plan planFor(const KnownRegion &known, const Choice &choice, runtime::Integers sizes,
                      std::vector<KernelRequest> &kernels);

} // namespace fly
