#include "Schedule/Contract/StagedActivations.h"

namespace fly {
namespace {

constexpr int64_t kWordBytes = 4, kSignalBytes = 8;

/// With the one of zeros.
int64_t roundsOf(const TermPlan &plan, const MatrixUnit &unit) {
  return llvm::divideCeilSigned(plan.tiles(), int64_t(unit.slots)) + 1;
}

} // namespace

int64_t stagedDepth(const TermPlan &plan, const MatrixUnit &unit) {
  return roundsOf(plan, unit) * unit.slots * plan.tileSize();
}

/// A thread takes the same few terms of each tile of a round. Its neighbours take the next columns
/// and then the next terms, so that a wave both reads and writes whole sectors.
void scheduleStaging(Product &product, const TermPlan &plan, const MatrixUnit &unit) {
  constexpr int64_t kNeighbours = 8;
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  int64_t bytes = product.operandType().getWidth() / 8, panel = *product.op.getPanel();
  int64_t lanes = std::max<int64_t>(kTermPiece, plan.order.size()), rounds = roundsOf(plan, unit);
  int64_t words = lanes * bytes / kWordBytes, pieces = plan.tileSize() / lanes;
  int64_t entryBytes = unit.slots * kWordBytes;
  Indices shape = {product.columns.ceilDiv(panel), rounds, panel / kNeighbours, pieces,
                   kNeighbours};
  kernel.forEachThread(shape, [&](const Indices &job) {
    if (kernel.machine.overlapsLaunches) {
      AwaitEarlierOp::create(b);
      AdmitNextOp::create(b);
    }
    IndexExpr inPanel = job[2] * kNeighbours + job[4];
    Place place = {0, 0, kernel.clampBelow(job[0] * panel + inPanel, product.columns)};
    SmallVector<Value> bySlot;
    for (int64_t slot = 0; slot < unit.slots; ++slot)
      bySlot.push_back(
          activationWords(product, plan, place, job[1] * unit.slots + slot, job[3] * lanes, lanes));
    IndexExpr first = ((job[0] * rounds + job[1]) * pieces + job[3]) * words * panel + inPanel;
    Value offset = kernel.emit(first * (entryBytes / bytes));
    for (int64_t word = 0; word < words; ++word) {
      Value entry =
          b.fromLanes(llvm::map_to_vector(bySlot, [&](Value each) { return b.lane(each, word); }));
      WriteOp::create(b, entry, product.stagedActivations(), offset, word * panel * entryBytes,
                      entryBytes);
    }
  });
}

ActivationRing::ActivationRing(const GpuDivision &work)
    : ActivationSource(work), roundBytes(work.blocking.columns * work.unit.slots *
                                         work.plan.tileSize() * work.elementBytes()),
      turnBytes(roundBytes * work.blocking.termWaves) {}

IndexExpr ActivationRing::startOfGroup(const IndexExpr &turn) const {
  return turn.mod(work.blocking.ringTurns) * turnBytes + work.termWave * roundBytes;
}

int64_t ActivationRing::displacementOf(int64_t word) const {
  return word * work.blocking.columns * work.unit.slots * kWordBytes;
}

Value ActivationRing::signalAt(Signal signal, const IndexExpr &turn) const {
  IndexExpr position = turn.mod(work.blocking.ringTurns) * 2 + int64_t(signal == Signal::Free);
  return work.kernel.emit(position * kSignalBytes + signals);
}

Value ActivationRing::isZero(const IndexExpr &index) const {
  return work.kernel.isBelow(work.kernel.emit(index), 1);
}

void ActivationRing::await(Signal signal, const IndexExpr &turn) const {
  ScheduledKernel &kernel = work.kernel;
  Value place = signalAt(signal, turn);
  Value lap = kernel.emit(turn.floorDiv(work.blocking.ringTurns).mod(2));
  SignalWaitOp::create(kernel.b, kernel.shared, place, kernel.b.resize(lap, 32));
}

void ActivationRing::fill(const IndexExpr &turn) const {
  ScheduledKernel &kernel = work.kernel;
  int64_t rounds = roundsOf(work.plan, work.unit), together = work.blocking.termWaves;
  IndexExpr panel = work.corner.column.floorDiv(work.blocking.columns);
  for (int64_t wave = 0; wave < together; ++wave) {
    IndexExpr round = kernel.clampBelow((work.firstTurn + turn) * together + wave, rounds);
    Value from = kernel.emit((panel * rounds + round) * (roundBytes / work.elementBytes()));
    Value to = kernel.emit(turn.mod(work.blocking.ringTurns) * turnBytes + wave * roundBytes);
    BulkCopyOp::create(kernel.b, work.product.stagedActivations(), from, kernel.shared, to,
                       signalAt(Signal::Full, turn), roundBytes);
  }
}

void ActivationRing::begin() {
  ScheduledKernel &kernel = work.kernel;
  int64_t places = work.blocking.ringTurns, waves = work.threads() / kernel.machine.waveSize;
  signals = kernel.reserveShared(2 * places * kSignalBytes);
  kernel.ifThen(isZero(work.thread), [&] {
    for (int64_t turn = 0; turn < places; ++turn) {
      SignalInitOp::create(kernel.b, kernel.shared, signalAt(Signal::Full, turn),
                           work.blocking.termWaves);
      SignalInitOp::create(kernel.b, kernel.shared, signalAt(Signal::Free, turn), waves);
    }
    MatrixFenceOp::create(kernel.b);
    // The staging let this launch start only once all before it had ended. So the copies alone
    // wait.
    if (kernel.machine.overlapsLaunches)
      AwaitEarlierOp::create(kernel.b);
    for (int64_t turn = 0; turn < std::min(places, work.turns()); ++turn)
      fill(turn);
  });
  BarrierOp::create(kernel.b);
}

void ActivationRing::acquire(const IndexExpr &turn) const { await(Signal::Full, turn); }

/// The place that is filled again is the last turn's, which the other waves have most likely left.
void ActivationRing::release(const IndexExpr &turn) const {
  ScheduledKernel &kernel = work.kernel;
  Builder &b = kernel.b;
  int64_t refills = work.turns() - work.blocking.ringTurns;
  if (refills <= 0)
    return;
  kernel.ifThen(isZero(work.thread.mod(kernel.machine.waveSize)),
                [&] { SignalArriveOp::create(b, kernel.shared, signalAt(Signal::Free, turn)); });
  Value last = b.sub(kernel.emit(turn), 1);
  kernel.ifThen(b.bitAnd(isZero(work.thread), kernel.isBelow(last, refills)), [&] {
    IndexExpr left = kernel.bindCounter(last, refills);
    await(Signal::Free, left);
    fill(left + work.blocking.ringTurns);
  });
}

} // namespace fly
