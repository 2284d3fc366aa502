// Chooses how a GPU takes on a product, and puts its parts together: the division of the work, a
// loader for each operand, the main loop, and the epilogue.
#include "Schedule/Contract/GpuMainLoop.h"
#include "Schedule/Contract/ProductShape.h"
#include "Schedule/Contract/StagedActivations.h"
#include "Schedule/Contract/SumExchange.h"
#include "Schedule/Schedule.h"
#include "Support/Error.h"

namespace fly {
namespace {

template <typename Source>
void emitProduct(GpuDivision &work) {
  ScheduledKernel &kernel = work.kernel;
  kernel.threads = work.threads();
  Source activations(work);
  WeightLoader weights(work);
  // The sums take the activations' place.
  SumExchange exchange(work, activations.sharedBytes());
  kernel.reserveShared(std::max(activations.sharedBytes(), exchange.sharedBytes()));

  Value block = kernel.toIndex(BlockIdOp::create(kernel.b));
  kernel.ifThen(kernel.isBelow(block, work.blocks()), [&] {
    work.locate(block);
    work.product.statistics.emit(work.product, work.corner, work.blocking.columns);
    Epilogue epilogue(work.product, work.plan);
    if (work.product.splits() > 1)
      epilogue.split = work.split;
    exchange.readAhead(epilogue);
    SmallVector<Value> sums = GpuMainLoop(work, activations, weights).emit();
    // Any sooner, the next kernel's blocks would crowd onto the few processors that have room.
    if (kernel.machine.overlapsLaunches)
      AdmitNextOp::create(kernel.b);
    if (weights.mayOverflow())
      epilogue.doubtSums({singleElements(IndexExpr(work.product.depth))}, 0);
    exchange.emit(sums, epilogue);
  });
  kernel.kernel.setTurnSize(work.product.accumulators() * work.blocking.rows() *
                            work.tilesInTurn() * work.plan.tileSize());
  kernel.kernel.setProductBlocks(work.typicalBlocks());
  kernel.finish(work.blocks(), 1);
}

} // namespace

bool scheduleGpuProduct(Product &product) {
  const Machine &machine = product.kernel.machine;
  SmallVector<const MatrixInstruction *> instructions;
  if (product.op.getTypicalM() > machine.dotColumns)
    instructions = machine.matrixInstructions(product.operandType(), product.operandType());
  TermPlans plans = possiblePlans(product);
  std::optional<Phase> phase = product.op.getPhase();
  const MatrixInstruction *grouped = groupInstructionOf(instructions);
  if (phase && (!plans.contains(*product.op.getTile()) || !grouped || !machine.copiesInBulk))
    fail("this product's phases were chosen for another chip");
  if (plans.empty())
    return false;
  if (phase)
    std::erase_if(plans, [&](const auto &each) { return each.first != *product.op.getTile(); });
  if (phase == Phase::Stage) {
    scheduleStaging(product, inCheapestOrder(product, plans.begin()->second), grouped->unit);
    return true;
  }
  if (phase == Phase::Finish) {
    scheduleFinish(product, plans.begin()->second);
    return true;
  }

  ProductShape shape = shapeOf(product, plans);
  std::vector<Blocking> ranked = rankBlockings(machine, instructions, shape);
  if (ranked.empty() && phase && (!shape.threads || shape.threads == machine.blockThreads))
    fail("this product's phases were chosen for another chip");
  if (ranked.empty())
    return false;
  Blocking blocking = ranked[product.op.getVariant().value_or(0) % ranked.size()];
  logBlocking(machine, shape, blocking);
  GpuDivision work(product, blocking, inCheapestOrder(product, plans.at(blocking.terms)));
  (phase ? emitProduct<ActivationRing> : emitProduct<ActivationLoader>)(work);
  return true;
}

} // namespace fly
