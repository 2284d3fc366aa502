#include "Schedule/Contract/Rings.h"

#include "Schedule/Contract/Staging.h"

namespace fly {
namespace {

constexpr int64_t kSignalBytes = 8;

/// Deals out `count` jobs, of which `body` takes the one that lies `first` past its own number.
void shareOut(ScheduledKernel &kernel, int64_t count, const IndexExpr &own, int64_t workers,
              function_ref<void(int64_t first)> body) {
  for (int64_t first = 0; first < count; first += workers) {
    if (first + workers <= count)
      body(first);
    else
      kernel.ifThen(kernel.isBelow(kernel.emit(own), count - first), [&] { body(first); });
  }
}

} // namespace

IndexExpr ActivationRing::sourceOf(const Turn &turn, int64_t termWave) const {
  int64_t rounds = roundsOf(work.plan, work.unit);
  IndexExpr round = kernel.clampBelow(turn.ofOutputs * work.blocking.termWaves + termWave, rounds);
  return (turn.panel * rounds + round) * (roundBytes / work.product.stagedUnit());
}

Value SignalledRing::signalAt(Signal signal, const IndexExpr &turn) const {
  IndexExpr position = turn.mod(work.blocking.ringTurns) * 2 + int64_t(signal == Signal::Free);
  return kernel.emit(position * kSignalBytes + signals);
}

void SignalledRing::ifThread(int64_t thread, function_ref<void()> body) const {
  kernel.ifThen(b.compare(Builder::Predicate::eq, ThreadIdOp::create(b), thread), body);
}

void SignalledRing::await(Signal signal, const IndexExpr &turn) const {
  Value place = signalAt(signal, turn);
  Value lap = kernel.emit(turn.floorDiv(work.blocking.ringTurns).mod(2));
  SignalWaitOp::create(b, kernel.shared, place, b.resize(lap, 32));
}

void SignalledRing::fill(const Turn &turn) const {
  for (int64_t wave = 0; wave < work.blocking.termWaves; ++wave) {
    Value from = kernel.emit(sourceOf(turn, wave)),
          to = kernel.emit(startOf(turn) + wave * roundBytes);
    BulkCopyOp::create(b, work.product.stagedActivations(), from, kernel.shared, to,
                       signalAt(Signal::Full, turn.ofBlock), roundBytes);
  }
}

void SignalledRing::begin() {
  int64_t places = work.blocking.ringTurns, waves = work.threads() / kernel.machine.waveSize;
  signals = kernel.reserveShared(2 * places * kSignalBytes);
  ifThread(0, [&] {
    for (int64_t turn = 0; turn < places; ++turn) {
      SignalInitOp::create(b, kernel.shared, signalAt(Signal::Full, turn), work.blocking.termWaves);
      SignalInitOp::create(b, kernel.shared, signalAt(Signal::Free, turn), waves);
    }
    MatrixFenceOp::create(b);
  });
  BarrierOp::create(b);
}

void SignalledRing::produce() const {
  int64_t places = work.blocking.ringTurns;
  auto fillWhenFree = [&](Value number, ValueRange) {
    Turn turn = work.turnAt(kernel.bindCounter(number, work.turnsOfBlock));
    kernel.ifThen(b.compare(Builder::Predicate::uge, number, places), [&] {
      await(Signal::Free, kernel.bindCounter(b.sub(number, places), work.turnsOfBlock));
    });
    fill(turn);
    return SmallVector<Value>();
  };
  ifThread(work.threads(), [&] {
    // The staging let this launch start only once all before it had ended. So the copies alone
    // wait.
    if (kernel.machine.overlapsLaunches)
      AwaitEarlierOp::create(b);
    Value begin = kernel.emit(0);
    kernel.loop(begin, kernel.emit(work.turnsOfBlock), 1, {}, fillWhenFree);
  });
}

void SignalledRing::acquire(const Turn &turn) const { await(Signal::Full, turn.ofBlock); }

void SignalledRing::release(const Turn &turn) const {
  if (work.turnsOfBlock.range().high <= work.blocking.ringTurns)
    return;
  kernel.ifThen(kernel.isBelow(kernel.emit(work.thread.mod(kernel.machine.waveSize)), 1), [&] {
    SignalArriveOp::create(b, kernel.shared, signalAt(Signal::Free, turn.ofBlock));
  });
}

void CopiedRing::fill(const Turn &turn) const {
  const Machine &machine = kernel.machine;
  int64_t waveBytes = int64_t(machine.waveSize) * machine.copyBytes;
  for (int64_t termWave = 0; termWave < work.blocking.termWaves; ++termWave) {
    Value from =
        kernel.emit(sourceOf(turn, termWave) + wave * (waveBytes / work.product.stagedUnit()));
    Value to = kernel.emit(startOf(turn) + termWave * roundBytes + wave * waveBytes);
    shareOut(kernel, roundBytes / waveBytes, wave, work.threads() / machine.waveSize,
             [&](int64_t first) {
               CopyStartOp::create(b, work.product.stagedActivations(), from, kernel.shared, to,
                                   first * waveBytes, machine.copyBytes);
             });
  }
}

void CopiedRing::begin() {
  int64_t size = kernel.machine.waveSize;
  Value own = UniformOp::create(b, b.resize(kernel.emit(work.thread.floorDiv(size)), 32));
  wave = kernel.bindCounter(kernel.toIndex(own), work.threads() / size);
  fill(work.turnAt(0));
}

/// Past the barrier, every wave has left the other place.
void CopiedRing::acquire(const Turn &turn) const {
  CopyWaitOp::create(b);
  BarrierOp::create(b);
  Value next = kernel.emit(turn.ofBlock + 1);
  kernel.ifThen(kernel.isBelow(next, work.turnsOfBlock),
                [&] { fill(work.turnAt(kernel.bindCounter(next, work.turnsOfBlock))); });
}

void WrittenRing::acquire(const Turn &turn) const {
  Type piece = Builder::withLanes(b.getI32Type(), kPieceWords);
  int64_t pieces = roundBytes / kPieceBytes;
  for (int64_t termWave = 0; termWave < work.blocking.termWaves; ++termWave) {
    IndexExpr source = sourceOf(turn, termWave);
    // Threads past the last piece repeat it, as a read in a branch would not start early.
    for (int64_t first = 0; first < pieces; first += work.threads()) {
      IndexExpr own = kernel.clampBelow(work.thread + first, pieces) * kPieceBytes;
      IndexExpr varying = own.withoutConstant();
      Value words =
          ReadOp::create(b, piece, work.product.stagedActivations(),
                         kernel.emit(source + varying.floorDiv(work.product.stagedUnit())),
                         own.getConstant(), kPieceBytes);
      WriteOp::create(b, words, kernel.shared, kernel.emit(startOf(turn) + varying),
                      termWave * roundBytes + own.getConstant(), kPieceBytes);
    }
  }
  BarrierOp::create(b);
}

} // namespace fly
