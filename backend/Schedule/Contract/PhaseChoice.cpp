// Weighs the ways to take on a product in phases, against one launch.
#include "Schedule/Contract/Phases.h"
#include "Schedule/Contract/ProductShape.h"
#include "Schedule/Contract/Staging.h"
#include "Schedule/Schedule.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

constexpr int64_t kMostSplits = 16, kMostPanel = 256;
/// With fewer terms a lane reads less than 16 bytes of 4-bit codes at once. Only a small shared
/// memory makes that worth while.
constexpr int64_t kLeastTile = 32;
/// Of the launch that sorts groups.
constexpr double kSortingCycles = 5000;

/// A section as its blockings see it, and the elements of a column if it is staged.
struct Way {
  ProductShape shape;
  int64_t stagedDepth = 0;
};

struct Candidate {
  ProductShape plain;
  /// For each size of tile.
  SmallVector<Way, 2> stagings;
  SmallVector<const MatrixInstruction *> instructions;
  const DType *operands;
  /// Through all accumulators.
  int64_t rows, siblingRows;
  /// 0 unless its batches can be grouped.
  int64_t groups;
  /// Whether its prologue finds the activations' scales.
  bool quantises;
};

std::optional<Candidate> candidateOf(KernelOp section, const Machine &machine, Siblings siblings) {
  auto op = dyn_cast<ContractOp>(sectionsOf(section).front());
  hoistReductions(section);
  ScheduledKernel kernel(section, machine, siblings);
  std::optional<Product> product = op ? Product::of(kernel, op) : std::nullopt;
  if (!product || product->rows.asConstant().value_or(0) == 0 ||
      (product->statistics.bytesForThread() > 0 && !op.getNarrow()))
    return std::nullopt;
  std::optional<GroupKey> key = GroupKey::of(kernel, op);
  if (!key && product->batches != 1)
    return std::nullopt;
  TermPlans plans = possiblePlans(*product);
  if (plans.empty())
    return std::nullopt;
  Candidate candidate = {shapeOf(*product, plans),
                         {},
                         instructionsFor(*product, kMostPanel),
                         &DType::named(product->narrowing               ? "uint8"
                                       : product->operandType().isF16() ? "float16"
                                                                        : "bfloat16"),
                         product->rows.getConstant() * product->accumulators(),
                         siblings.rows,
                         key ? key->groups : 0,
                         op.getNarrow() && !op.getLhs().getOps<ReduceOp>().empty()};
  const MatrixInstruction *staged = instructionForPhases(candidate.instructions);
  for (const auto &[size, plan] : plans) {
    if (!staged || (staged->waves > 1 && size < std::min(kLeastTile, plans.rbegin()->first)))
      continue;
    candidate.stagings.push_back(
        {shapeOf(*product, {{size, plan}}),
         bytesOfColumn(*product, plan, staged->unit) / product->stagedUnit()});
    candidate.stagings.back().shape.isStaged = true;
  }
  return candidate;
}

EstimatedBlocking estimate(const Machine &machine, const Candidate &candidate,
                           const ProductShape &shape) {
  // A CPU decodes a weight in about the time that it multiplies two columns by it.
  if (!machine.isGpu())
    return {{},
            shape.columns * 4 <= machine.vectorRegisters
                ? double(shape.batches * (shape.columns + 2))
                : INFINITY};
  bool usesLanes = shape.columns <= machine.dotColumns;
  return bestBlocking(
      machine, usesLanes ? ArrayRef<const MatrixInstruction *>() : candidate.instructions, shape);
}

/// Groups are seldom of a size that a power of two suits.
SmallVector<int64_t> panelsFor(const Machine &machine, const Candidate &candidate,
                               const ProductShape &shape) {
  SmallVector<int64_t> panels;
  bool isGrouped = candidate.groups != 0;
  for (int64_t panel = shape.isStaged ? kLeastPanel : 2;
       panel <= (isGrouped ? kMostPanel : std::max(shape.columns, kLeastPanel));
       panel += isGrouped ? std::min(panel, kLeastPanel) : panel)
    if (!machine.trialPanel || machine.trialPanel == panel)
      panels.push_back(panel);
  return panels;
}

Phases::Section sectionFor(const Candidate &candidate, const Way &way, const Blocking &blocking) {
  const ProductShape &shape = way.shape;
  const DType *sums = &DType::named("float32");
  int64_t streams =
      shareOfStreams(blocking.streams, candidate.rows, candidate.rows + candidate.siblingRows);
  Phases::Section section = {shape.panel,
                             shape.isStaged ? shape.tileSizes.front() : 0,
                             mostEmptySlots(std::max<int64_t>(candidate.groups, 1), shape.panel),
                             {}};
  if (shape.isStaged)
    section.workspace.push_back({.dtype = candidate.operands,
                                 .forPanel = shape.panel * way.stagedDepth,
                                 .besides = streams * kFlagBytes / shape.elementBytes});
  if (shape.splits > 1)
    section.workspace.push_back({.dtype = sums, .forColumn = shape.splits * candidate.rows});
  if (streams != 0)
    section.workspace.push_back(
        {.dtype = sums, .besides = streams * shape.accumulators * blocking.sums()});
  if (candidate.groups != 0)
    section.workspace.push_back(
        {.dtype = &DType::named("int32"), .forPanel = shape.panel, .besides = 1});
  return section;
}

/// What all sections of a launch have in common.
struct Plan {
  bool isStaged;
  int64_t splits = 1;
  /// Open at first, for the largest section to settle.
  std::optional<int64_t> streams = 0;
};

struct Estimated {
  Phases::Section section;
  int64_t streams = 0;
  double cycles = INFINITY;
};

Estimated bestSection(const Machine &machine, const Candidate &candidate, const Plan &plan) {
  Estimated best;
  for (Way way : plan.isStaged ? candidate.stagings : SmallVector<Way, 2>{{candidate.plain}}) {
    ProductShape &shape = way.shape;
    if (plan.isStaged && machine.trialTile && machine.trialTile != shape.tileSizes.front())
      continue;
    shape.splits = plan.splits;
    shape.streams = plan.streams;
    for (int64_t panel : panelsFor(machine, candidate, shape)) {
      shape.panel = panel;
      if (candidate.groups != 0) {
        shape.columns = panel;
        shape.batches =
            std::lround(expectedPanels(candidate.plain.batches, candidate.groups, panel));
      }
      if (auto [blocking, cycles] = estimate(machine, candidate, shape); cycles < best.cycles)
        best = {sectionFor(candidate, way, blocking), blocking.streams, cycles};
    }
  }
  return best;
}

std::vector<Plan> plansFor(const Machine &machine, bool isGrouped) {
  if (machine.trialStreams && !isGrouped)
    return {{true, 1, machine.trialStreams}};
  if (machine.trialSplits)
    return {{true, isGrouped ? 1 : machine.trialSplits}};
  if (isGrouped)
    return {{false}, {true}};
  std::vector<Plan> plans = {{true, 1, std::nullopt}};
  for (int64_t splits = 2; splits <= kMostSplits; ++splits)
    plans.push_back({true, splits});
  return plans;
}

} // namespace

Phases choosePhases(KernelOp kernel, const Machine &machine, bool againstVendor) {
  std::vector<Candidate> candidates;
  for (size_t position = 0; position < sectionsOf(kernel).size(); ++position) {
    std::optional<Candidate> candidate =
        candidateOf(copyWithOnly(kernel, position), machine, {siblingRows(kernel, position), {}});
    if (!candidate || (againstVendor && candidate->plain.isCostly) ||
        (position > 0 && candidate->groups != candidates.front().groups))
      return {};
    candidates.push_back(*candidate);
  }
  // Each counts its siblings' rows, so any one stands for the launch.
  const Candidate &largest = *std::ranges::max_element(candidates, {}, &Candidate::rows);
  bool isGrouped = largest.groups != 0;
  double least = againstVendor ? cyclesWithVendor(machine, largest.plain)
                               : estimate(machine, largest, largest.plain).cycles;
  // The estimates were not fitted to such weights, so only a large gain counts.
  if (largest.plain.packedAcrossRows && !isGrouped)
    least /= 2;
  // Nor to launches that wait for each other, which a product that is bound by memory cannot hide.
  if (!machine.overlapsLaunches && !isGrouped && largest.plain.columns <= kLeastPanel)
    least = 0;
  // Each block of one launch would quantise all the activations again.
  if (largest.quantises && !isGrouped)
    least = INFINITY;
  if (isGrouped && machine.isGpu())
    least -= kSortingCycles;
  if (machine.trialSplits || machine.trialStreams)
    least = INFINITY;

  Phases chosen;
  for (Plan plan : plansFor(machine, isGrouped)) {
    Estimated leader = bestSection(machine, largest, plan);
    plan.streams = leader.streams;
    Phases phases = {{}, plan.splits, leader.streams, isGrouped};
    for (const Candidate &each : candidates) {
      Estimated own = &each == &largest ? leader : bestSection(machine, each, plan);
      if (std::isfinite(own.cycles))
        phases.sections.push_back(own.section);
    }
    if (phases.sections.size() == candidates.size() && leader.cycles < least) {
      least = leader.cycles;
      chosen = phases;
    }
  }
  return chosen;
}

} // namespace fly
