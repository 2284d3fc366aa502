#include "Schedule/Contract/ProductShape.h"

#include "Decode/WeightEmitter.h"
#include "Schedule/Contract/GpuNarrowing.h"

namespace fly {
namespace {

/// With more, each weight needs reads of its own.
constexpr size_t kMostPlanes = 2;

/// Planes that lie in blocks with their scales are seldom aligned, and then take as many registers
/// and instructions as any other decode.
bool hasPlanesInBlocks(Product &product, const TermPlan &plan) {
  DenseSet<Value> tensors;
  for (RowLoad load : product.findRowLoads())
    tensors.insert(load.op.getBuffer());
  return plan.varyingLoads > 1 && std::cmp_less_equal(tensors.size(), product.accumulators());
}

bool takesManyOps(DecodeEmitter &terms, Value weight) {
  constexpr int kManyOps = 12;
  llvm::SetVector<Value> seen;
  seen.insert(weight);
  int ops = 0;
  for (size_t next = 0; next < seen.size(); ++next) {
    Value value = seen[next];
    const LaneInfo &info = terms.analysis.of(value);
    if (info.uniform || info.constant || info.bits || info.hasStructure() || !value.getDefiningOp())
      continue;
    if (Value code = info.alias ? info.alias : terms.tables().codeOf(value);
        code && code != value) {
      seen.insert(code);
    } else {
      ++ops;
      seen.insert_range(value.getDefiningOp()->getOperands());
    }
  }
  return ops > kManyOps;
}

} // namespace

TermPlans possiblePlans(Product &product) {
  TermPlans plans;
  bool packedAcrossRows = product.isPackedAcrossRows();
  for (int64_t elements : {16, 32, 64}) {
    std::optional<TermPlan> plan = product.planTerms(elements);
    // Where each weight needs reads of its own, only a short tile fits the registers.
    if (plan && (plans.empty() || (!packedAcrossRows && plan->varyingLoads <= kMostPlanes)))
      plans.try_emplace(plan->tileSize(), *plan);
  }
  if (product.kernel.machine.isGpu())
    narrowForGpu(product, plans);
  return plans;
}

/// All weights meet the same activations, so the first that cares decides.
TermPlan inCheapestOrder(Product &product, TermPlan plan, bool scalesRuns) {
  DecodeEmitter probe = product.probe(plan);
  const std::optional<Narrowing> &narrowing = product.narrowing;
  // A lane then takes halves of other lanes' runs.
  if (narrowing && narrowing->crossesSlots() && product.weightBits() == 8)
    return plan;
  for (auto [position, weight] : llvm::enumerate(product.weights)) {
    if (narrowing) {
      plan.order = narrowing->weights[position].cheapestOrder(probe);
    } else {
      WeightEmitter emitter(probe, weight.narrow);
      if (scalesRuns)
        emitter.factor();
      plan.order = emitter.cheapestOrder();
    }
    if (plan.order.size() > 1)
      break;
  }
  return plan;
}

SmallVector<const MatrixInstruction *> instructionsFor(Product &product, int64_t columns) {
  const Machine &machine = product.kernel.machine;
  if (columns <= machine.dotColumns || (product.narrowing && product.narrowing->needsLanes))
    return {};
  if (const std::optional<Narrowing> &narrowing = product.narrowing)
    return machine.matrixInstructions(narrowing->weights.front().element,
                                      narrowing->activation.element);
  return machine.matrixInstructions(product.operandType(), product.operandType());
}

ProductShape shapeOf(Product &product, const TermPlans &plans) {
  constexpr int64_t kManyRows = 1 << 14, kTermsInStep = 16;
  Type operands = product.operandType();
  bool planesInBlocks = hasPlanesInBlocks(product, plans.begin()->second);
  ProductShape shape = {.batches = product.typicalBatches(),
                        .rows = product.rows.asConstant().value_or(kManyRows) +
                                product.kernel.siblings.rows / product.accumulators(),
                        .columns = product.typicalColumns(),
                        .depth = product.depth,
                        .elementBytes = product.stagedUnit(),
                        .stagedBits = product.stagedBytes(8),
                        .scaleBytes = product.stagedTileBytes(0),
                        .tileSizes = llvm::to_vector_of<int64_t>(llvm::make_first_range(plans)),
                        .packedAcrossRows = product.isPackedAcrossRows(),
                        .codeBits = 0,
                        .decodesPairs = !planesInBlocks,
                        .hasDot = product.kernel.machine.hasDot(operands),
                        .accumulators = product.accumulators(),
                        // Lanes that multiply by themselves have too few sums for it to matter.
                        .compensates = !operands.isF32() && !product.narrowing &&
                                       product.depth > kTermsInStep * longestChain(operands),
                        .promotes = product.narrowing && product.narrowing->promotesByTurn,
                        .bytesForThread = product.statistics.bytesForThread(),
                        .threads = product.kernel.siblings.threads,
                        .panel = product.op.getPanel().value_or(0),
                        .splits = product.splits(),
                        .isStaged = product.isStaged(),
                        .streams = product.op.getStreams().value_or(0)};
  if (shape.streams != 0) {
    auto sums = cast<BufferType>(product.op.getWorkspace().back().getType());
    shape.mostSums =
        cast<AffineConstantExpr>(sums.getSizes().front()).getValue() / product.streams();
  }
  shape.isCostly =
      shape.packedAcrossRows || planesInBlocks || plans.begin()->second.varyingLoads > kMostPlanes;
  DecodeEmitter longest = product.probe(plans.rbegin()->second);
  if (product.narrowing || product.isExact()) {
    shape.hasDot = true;
    for (const NarrowWords &weight :
         product.narrowing ? ArrayRef(product.narrowing->weights) : ArrayRef<NarrowWords>())
      shape.codeBits = std::max<int64_t>(shape.codeBits, weight.storedBits(longest));
    return shape;
  }
  for (Factor weight : product.weights) {
    WeightEmitter emitter(longest, weight.narrow);
    shape.codeBits = std::max<int64_t>(shape.codeBits, emitter.storedBits());
    shape.isLong |= takesManyOps(longest, weight.narrow);
    // Weights that need no decode cost no more than the cheapest.
    shape.decodesPairs &= emitter.decodesPairs() || emitter.storedBits() >= 16;
  }
  return shape;
}

} // namespace fly
