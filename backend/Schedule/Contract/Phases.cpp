#include "Schedule/Contract/Phases.h"

#include "Schedule/Contract/ProductShape.h"
#include "Schedule/Contract/StagedActivations.h"
#include "Schedule/Schedule.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

constexpr int64_t kMostSplits = 16;
/// With fewer terms a lane reads less than 16 bytes of 4-bit codes at once.
constexpr int64_t kLeastTile = 32;

struct Staging {
  ProductShape shape;
  int64_t depth;
};

/// As its blockings see it: in one launch, and staged in each size of tile.
struct Candidate {
  ProductShape plain;
  SmallVector<Staging, 2> stagings;
  SmallVector<const MatrixInstruction *> instructions;
  int64_t rows;
};

std::optional<Candidate> candidateOf(KernelOp section, const Machine &machine, Siblings siblings) {
  auto op = dyn_cast<ContractOp>(sectionsOf(section).front());
  hoistReductions(section);
  ScheduledKernel kernel(section, machine, siblings);
  std::optional<Product> product = op ? Product::of(kernel, op) : std::nullopt;
  if (!product || product->batches != 1 || product->rows.asConstant().value_or(0) == 0 ||
      product->statistics.bytesForThread() > 0)
    return std::nullopt;
  TermPlans plans = possiblePlans(*product);
  if (plans.empty())
    return std::nullopt;
  auto instructions = machine.matrixInstructions(product->operandType(), product->operandType());
  const MatrixInstruction *grouped = groupInstructionOf(instructions);
  if (!grouped)
    return std::nullopt;
  Candidate candidate = {shapeOf(*product, plans), {}, instructions, product->rows.getConstant()};
  for (const auto &[size, plan] : plans)
    if (size >= std::min(kLeastTile, plans.rbegin()->first))
      candidate.stagings.push_back(
          {shapeOf(*product, {{size, plan}}), stagedDepth(plan, grouped->unit)});
  return candidate;
}

struct Estimated {
  Phases::Section section = {};
  double cycles = INFINITY;
};

Estimated bestSection(const Machine &machine, const Candidate &candidate, int64_t splits) {
  Estimated best;
  int64_t sums = splits * candidate.plain.accumulators * candidate.rows;
  for (auto [shape, depth] : candidate.stagings) {
    shape.splits = splits;
    int64_t tile = shape.tileSizes.front();
    for (shape.panel = kLeastPanel; shape.panel <= shape.columns; shape.panel *= 2) {
      if ((machine.trialPanel && machine.trialPanel != shape.panel) ||
          (machine.trialTile && machine.trialTile != tile))
        continue;
      if (double cycles = leastCycles(machine, candidate.instructions, shape); cycles < best.cycles)
        best = {{shape.panel, tile, depth, sums}, cycles};
    }
  }
  return best;
}

} // namespace

SmallVector<Phase> Phases::launches() const {
  SmallVector<Phase> all = {Phase::Stage, Phase::Multiply};
  if (splits > 1)
    all.push_back(Phase::Finish);
  return all;
}

Phases choosePhases(KernelOp kernel, const Machine &machine, bool againstVendor) {
  std::vector<Candidate> candidates;
  for (size_t position = 0; position < sectionsOf(kernel).size(); ++position) {
    std::optional<Candidate> candidate =
        candidateOf(copyWithOnly(kernel, position), machine, {siblingRows(kernel, position), {}});
    if (!candidate || (againstVendor && candidate->plain.isCostly))
      return {};
    candidates.push_back(*candidate);
  }
  // Each counts its siblings' rows, so any one stands for the launch.
  const Candidate &largest = *std::ranges::max_element(candidates, {}, &Candidate::rows);
  double least = againstVendor ? cyclesWithVendor(machine, largest.plain)
                               : leastCycles(machine, largest.instructions, largest.plain);
  // The estimates were not fitted to such weights, so only a large gain counts.
  if (largest.plain.packedAcrossRows)
    least /= 2;
  Phases chosen;
  for (int64_t splits = 1; splits <= kMostSplits; ++splits) {
    Phases phases = {{}, splits};
    double slowest = 0;
    for (const Candidate &each : candidates) {
      auto [section, cycles] = bestSection(machine, each, splits);
      if (&each == &largest || !std::isfinite(cycles))
        slowest = std::max(slowest, cycles);
      phases.sections.push_back(section);
    }
    if (machine.trialSplits ? splits == machine.trialSplits && std::isfinite(slowest)
                            : slowest < least) {
      least = slowest;
      chosen = phases;
    }
  }
  return chosen;
}

void assignPhase(KernelOp kernel, const Phases &phases, Phase phase) {
  MLIRContext *context = kernel.getContext();
  Block &body = *kernel.getBody();
  unsigned next = llvm::count_if(body.getArgumentTypes(), llvm::IsaPred<BufferType>);
  LaneContext lanes(kernel);
  LaneAnalysis sizes(lanes, 1);
  for (auto [op, section] : llvm::zip_equal(kernel.getOps<ContractOp>(), phases.sections)) {
    auto add = [&](Type storage, const IndexExpr &count) {
      constexpr unsigned kAlignment = 16;
      Type type = BufferType::get(context, storage, {count.toAffine(context)},
                                  {getAffineConstantExpr(1, context)}, kAlignment);
      op.getWorkspaceMutable().append(body.insertArgument(next++, type, op.getLoc()));
    };
    IndexExpr columns = (*sizes.of(op.getM()).index)[0];
    add(op.getLhsType(), columns.ceilDiv(section.panel) * section.panel * section.stagedDepth);
    if (phases.splits > 1)
      add(Float32Type::get(context), columns * section.sums);
    op.setPhase(phase);
    op.setPanel(section.panel);
    op.setTile(section.tile);
    op.setSplits(phases.splits);
    if (phase != Phase::Multiply)
      op.removeVariantAttr();
  }
}

} // namespace fly
