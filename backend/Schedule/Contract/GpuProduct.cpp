// Chooses how a GPU takes on a product, and puts its parts together: the division of the work, a
// loader for each operand, the main loop, and the epilogue.
#include "Decode/WeightEmitter.h"
#include "Schedule/Contract/GpuMainLoop.h"
#include "Schedule/Contract/SumExchange.h"
#include "Schedule/Schedule.h"

namespace fly {
namespace {

/// By the size of their tiles.
using Plans = std::map<int64_t, TermPlan>;

Plans possiblePlans(Product &product, bool packedAcrossRows) {
  Plans plans;
  for (int64_t elements : {16, 32, 64}) {
    std::optional<TermPlan> plan = product.planTerms(elements);
    // Where each weight needs reads of its own, only a short tile fits the registers.
    if (plan && (plans.empty() || (!packedAcrossRows && plan->varyingLoads <= 2)))
      plans.try_emplace(plan->tileSize(), *plan);
  }
  return plans;
}

ProductShape shapeOf(Product &product, const Plans &plans, bool packedAcrossRows) {
  constexpr int64_t kManyRows = 1 << 14, kSomeBatches = 8, kTermsInStep = 16;
  Type operands = product.operandType();
  ProductShape shape = {
      .batches = product.batches.asConstant().value_or(kSomeBatches),
      .rows = product.rows.asConstant().value_or(kManyRows) +
              product.kernel.siblings.rows / product.accumulators(),
      .columns = static_cast<int64_t>(llvm::PowerOf2Ceil(product.op.getTypicalM())),
      .depth = product.depth,
      .elementBytes = elementBits(operands) / 8,
      .tileSizes = llvm::to_vector_of<int64_t>(llvm::make_first_range(plans)),
      .packedAcrossRows = packedAcrossRows,
      .codeBits = 0,
      .decodesPairs = true,
      .hasDot = product.kernel.machine.hasDot(operands),
      .accumulators = product.accumulators(),
      // Lanes that multiply by themselves have too few sums for it to matter.
      .compensates = !operands.isF32() && product.depth > kTermsInStep * longestChain(operands),
      .bytesForThread = product.statistics.bytesForThread(),
      .normalises = product.statistics.bytesForThread() > 0,
      .threads = product.kernel.siblings.threads};
  DecodeEmitter longest = product.probe(plans.rbegin()->second);
  for (Factor weight : product.weights) {
    WeightEmitter emitter(longest, weight.narrow);
    shape.codeBits = std::max<int64_t>(shape.codeBits, emitter.storedBits());
    shape.decodesPairs &= emitter.decodesPairs();
  }
  return shape;
}

/// All weights meet the same activations, so the first that cares decides.
SmallVector<int64_t> cheapestOrder(Product &product, const TermPlan &plan) {
  DecodeEmitter probe = product.probe(plan);
  for (Factor weight : product.weights)
    if (auto order = WeightEmitter(probe, weight.narrow).cheapestOrder(); order.size() > 1)
      return order;
  return {0};
}

void emitProduct(GpuDivision &work) {
  ScheduledKernel &kernel = work.kernel;
  kernel.threads = work.threads();
  ActivationLoader activations(work);
  WeightLoader weights(work);
  // The sums take the activations' place.
  SumExchange exchange(work, activations.sharedBytes());
  kernel.reserveShared(std::max(activations.sharedBytes(), exchange.sharedBytes()));
  Value shared = kernel.shared;

  Value block = kernel.toIndex(BlockIdOp::create(kernel.b));
  kernel.ifThen(kernel.isBelow(block, work.blocks()), [&] {
    work.locate(block);
    work.product.statistics.emit(work.product, work.corner, work.blocking.columns);
    Epilogue epilogue(work.product, work.plan);
    exchange.readAhead(epilogue);
    SmallVector<Value> sums = GpuMainLoop(work, activations, weights, shared).emit();
    // Any sooner, the next kernel's blocks would crowd onto the few processors that have room.
    if (kernel.machine.overlapsLaunches)
      AdmitNextOp::create(kernel.b);
    if (weights.mayOverflow())
      epilogue.doubtSums({singleElements(IndexExpr(work.product.depth))}, 0);
    exchange.emit(shared, sums, epilogue);
  });
  kernel.kernel.setTurnSize(work.product.accumulators() * work.blocking.rows() *
                            work.tilesInTurn() * work.plan.tileSize());
  kernel.finish(work.blocks(), 1);
}

} // namespace

bool scheduleGpuProduct(Product &product) {
  bool packedAcrossRows = product.isPackedAcrossRows();
  Plans plans = possiblePlans(product, packedAcrossRows);
  if (plans.empty())
    return false;

  const Machine &machine = product.kernel.machine;
  SmallVector<const MatrixInstruction *> instructions;
  if (product.op.getTypicalM() > machine.dotColumns)
    instructions = machine.matrixInstructions(product.operandType(), product.operandType());
  ProductShape shape = shapeOf(product, plans, packedAcrossRows);
  std::vector<Blocking> ranked = rankBlockings(machine, instructions, shape);
  if (ranked.empty())
    return false;

  Blocking blocking = ranked[product.op.getVariant().value_or(0) % ranked.size()];
  logBlocking(machine, shape, blocking);
  TermPlan plan = plans.at(blocking.terms);
  plan.order = cheapestOrder(product, plan);
  GpuDivision work(product, blocking, plan);
  emitProduct(work);
  return true;
}

} // namespace fly
