// Chooses how a GPU takes on a product, and puts its parts together: the division of the work, a
// loader for each operand, the main loop, and the epilogue.
#include "Schedule/Contract/GpuMainLoop.h"
#include "Schedule/Contract/GpuStreams.h"
#include "Schedule/Contract/ProductShape.h"
#include "Schedule/Contract/Rings.h"
#include "Schedule/Contract/ScaledRuns.h"
#include "Schedule/Contract/Staging.h"
#include "Schedule/Contract/SumExchange.h"
#include "Schedule/Schedule.h"
#include "Support/Error.h"

namespace fly {
namespace {

std::unique_ptr<ActivationSource> activationsFor(const GpuDivision &work) {
  if (!work.product.isStaged())
    return std::make_unique<ActivationLoader>(work);
  if (work.blocking.grouped())
    return std::make_unique<SignalledRing>(work);
  if (work.kernel.machine.copyBytes != 0)
    return std::make_unique<CopiedRing>(work);
  return std::make_unique<WrittenRing>(work);
}

/// The waves that multiply run `consume`, and their barriers leave the producer out.
void splitRoles(const GpuDivision &work, const ActivationSource &activations,
                function_ref<void()> consume) {
  Builder &b = work.kernel.b;
  int64_t consumers = work.threads(), residents = work.blocking.residents;
  Value group =
      UniformOp::create(b, b.binary<arith::DivUIOp>(ThreadIdOp::create(b), Machine::kProducers));
  work.kernel.ifThen(
      b.compare(Builder::Predicate::uge, group, consumers / Machine::kProducers),
      [&] {
        RoleOp::create(b, /*produces=*/true, consumers, residents);
        activations.produce();
      },
      [&] {
        RoleOp::create(b, /*produces=*/false, consumers, residents);
        consume();
        b.getInsertionBlock()->walk([&](Operation *op) {
          llvm::TypeSwitch<Operation *>(op).Case<BarrierOp, PublishOp, AwaitPublishedOp>(
              [&](auto wait) { wait.setThreads(consumers); });
        });
      });
}

void emitProduct(GpuDivision &&work) {
  Product &product = work.product;
  const Blocking &blocking = work.blocking;
  bool streams = product.streams() != 0;
  ScheduledKernel &kernel = work.kernel;
  kernel.threads = work.threads() + blocking.producerThreads();
  std::unique_ptr<ActivationSource> activations = activationsFor(work);
  WeightLoader weights(work);
  // The sums take the activations' place, unless the next tile's are on their way.
  int64_t ring = activations->sharedBytes();
  SumExchange exchange(work, streams ? ring : 0, streams ? blocking.spareBytes : ring);
  kernel.reserveShared(std::max(ring, exchange.sharedEnd()));

  auto consume = [&] {
    Epilogue epilogue(product, work.plan);
    if (product.splits() > 1)
      epilogue.split = work.split;
    if (!streams) {
      Place corner = work.cornerOf(work.turnAt(0));
      if (!product.isStaged())
        product.statistics.emit(product, corner, blocking.columns);
      exchange.readAhead(corner, epilogue);
    }
    GpuMainLoop loop(work, *activations, weights);
    work.emitTiles(
        [&](const Turn &first, const IndexExpr &count) {
          SmallVector<Value> sums = loop.emit(first, count);
          // So far only the producer has waited for the staging.
          if (blocking.hasProducer && (streams || product.statistics.bytesForColumn() > 0))
            AwaitEarlierOp::create(kernel.b);
          return sums;
        },
        [&](const Place &corner, ArrayRef<Value> sums) {
          if (weights.mayOverflow() || blocking.scalesRuns)
            epilogue.doubtSums({singleElements(IndexExpr(product.depth))}, 0);
          exchange.emit(corner, sums, epilogue);
        });
  };
  Value block = kernel.toIndex(BlockIdOp::create(kernel.b));
  kernel.ifThen(work.hasWork(block), [&] {
    work.locate(block);
    activations->begin();
    if (blocking.hasProducer)
      splitRoles(work, *activations, consume);
    else
      consume();
  });
  kernel.kernel.setTurnSize(product.accumulators() * blocking.rows() * work.tilesInTurn() *
                            work.plan.tileSize());
  kernel.kernel.setProductBlocks(work.typicalBlocks());
  kernel.finish(work.blocks(), 1);
}

} // namespace

bool scheduleGpuProduct(Product &product) {
  const Machine &machine = product.kernel.machine;
  TermPlans plans = possiblePlans(product);
  auto instructions =
      instructionsFor(product, product.isStaged() ? std::max(product.typicalColumns(), kLeastPanel)
                                                  : product.typicalColumns());
  std::optional<Phase> phase = product.op.getPhase();
  const MatrixInstruction *staged = instructionForPhases(instructions);
  if (product.isStaged() && (!plans.contains(*product.op.getTile()) || !staged))
    fail("this product's phases were chosen for another chip");
  if (plans.empty())
    return false;
  if (product.isStaged()) {
    std::erase_if(plans, [&](const auto &each) { return each.first != *product.op.getTile(); });
    placeStatistics(product, plans.begin()->second, staged->unit);
  }
  if (phase == Phase::Stage) {
    scheduleStaging(product, inCheapestOrder(product, plans.begin()->second), *staged);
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
  blocking.scalesRuns = ScaledRuns::suits(product, plans.at(blocking.terms), blocking);
  TermPlan plan = inCheapestOrder(product, plans.at(blocking.terms), blocking.scalesRuns);
  if (product.streams() != 0)
    emitProduct(GpuStreams(product, blocking, plan));
  else
    emitProduct(GpuDivision(product, blocking, plan));
  return true;
}

} // namespace fly
