// From a region and one call of it to a launch plan, and the guards under which other calls can
// share it.
#pragma once

#include "Driver/Compilation.h"
#include "Driver/Cut.h"
#include "Runtime/Regions.h"
#include "Runtime/Threads.h"
#include "Schedule/Contract/Phases.h"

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
  /// By chip.
  runtime::OnceMap<std::pair<std::string, Specialization>, Phases> phases;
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
  /// Only if it has attention. The keys are divided into so many parts.
  std::optional<Division> aroundScores;
  std::map<int64_t, Division> byParts;
};

/// What a call runs. Two calls with equal choices share a plan.
struct Choice {
  /// None if the outputs are empty.
  std::optional<Specialization> whole;
  /// As `Specialization` has it, for the guards.
  int64_t batch = 0;
  /// Of attention whose steps depend on its keys: whether it has many.
  std::optional<bool> isLong;
  /// Null if the kernel runs whole.
  const Division *division = nullptr;
  std::vector<Specialization> parts;
  /// Of the kernel that has the products, be it the whole or a part.
  Phases phases;

  bool leavesProducts(const KnownRegion &known) const {
    return known.unfused && division == &*known.unfused;
  }
  auto operator<=>(const Choice &) const = default;
};

/// If it `remembers`, the calls before this one decide whether it gets a general kernel.
Choice choose(KnownRegion &known, StringRef chip, const runtime::Example &call, bool remembers);

/// What the same call would run with many more keys, or fewer. It is built at once, so that a cache
/// that grows compiles nothing.
std::optional<Choice> forOtherLengths(KnownRegion &known, StringRef chip,
                                      const runtime::Example &call, const Choice &choice);

struct KernelRequest {
  const Fused *source;
  Specialization specialization;
  Phases phases = {};
  Phase phase = Phase::Multiply;

  bool operator==(const KernelRequest &) const = default;
};

/// The `fly.kernel`, which is the same for every chip.
OwningOpRef<ModuleOp> importRequest(Compilation &compilation, const KernelRequest &request);

/// Adds the kernels that it launches to `kernels`.
runtime::Plan planFor(const KnownRegion &known, const Choice &choice, runtime::Integers sizes,
                      std::vector<KernelRequest> &kernels);

} // namespace fly
