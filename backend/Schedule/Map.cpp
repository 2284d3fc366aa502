#include "Decode/DecodeEmitter.h"
#include "Schedule/Schedule.h"
#include "Schedule/StagedStore.h"
#include "Schedule/Tiling.h"

namespace fly {
namespace {

using Emitters = std::deque<DecodeEmitter>;

std::vector<Run> runsOf(ScheduledKernel &kernel, const TileSpace &space, Value tile) {
  return space.runsOf(kernel.bindCounter(tile, space.tileCount()));
}

Emitters emittersFor(ScheduledKernel &kernel, ArrayRef<Run> runs, unsigned lanes) {
  Emitters emitters;
  for (const Run &run : runs)
    emitters.emplace_back(kernel, lanes, kernel.map.getRegion(), run);
  return emitters;
}

void emitTile(ScheduledKernel &kernel, const TileSpace &space, Value tile) {
  std::vector<Run> runs = runsOf(kernel, space, tile);
  DecodeEmitter acrossRuns(kernel, runs.size(), kernel.map.getRegion(), firstOfEach(runs));
  Emitters emitters = emittersFor(kernel, runs, space.lanes);
  for (auto [position, emitter] : llvm::enumerate(emitters)) {
    emitter.shareFloatsWith(acrossRuns, position);
    for (StoreOp store : kernel.map.getOps<StoreOp>())
      emitter.emitStore(store);
  }
}

/// A work item is a tile, and the ragged elements follow the whole tiles.
void scheduleForCpu(ScheduledKernel &kernel, const Tiling &tiling) {
  Builder &b = kernel.b;
  auto range = WorkRangeOp::create(b);
  Value begin = kernel.toIndex(range.getBegin()), end = kernel.toIndex(range.getEnd());
  IndexExpr work = tiling.whole.tileCount();
  Value wholeTiles = kernel.emit(work);
  auto forEachTile = [&](const TileSpace &space, Value first, Value last) {
    kernel.loop(first, last, 1, {}, [&](Value tile, ValueRange) {
      emitTile(kernel, space, tile);
      return SmallVector<Value>();
    });
  };
  forEachTile(tiling.whole, begin, b.binary<arith::MinSIOp>(end, wholeTiles));
  if (tiling.ragged) {
    Value first = b.binary<arith::MaxSIOp>(b.sub(begin, wholeTiles), 0);
    forEachTile(*tiling.ragged, first, b.sub(end, wholeTiles));
    work = work + tiling.ragged->tileCount();
  }
  kernel.finish(work, tiling.whole.tileSize());
}

/// The threads past the last tile compute it again and store nothing, so that every thread reaches
/// the barrier of a staged store.
void emitBlockOfTiles(ScheduledKernel &kernel, const TileSpace &space, Value firstTile,
                      Value thread) {
  Builder &b = kernel.b;
  Value tiles = kernel.emit(space.tileCount()), tile = b.add(firstTile, thread);
  Value computed = b.binary<arith::MinUIOp>(tile, b.sub(tiles, 1));
  Emitters emitters = emittersFor(kernel, runsOf(kernel, space, computed), space.lanes);
  StagedStores staged(kernel, thread);
  SmallVector<StoreOp> direct;
  for (StoreOp store : kernel.map.getOps<StoreOp>()) {
    if (staged.tryStage(store, emitters))
      continue;
    direct.push_back(store);
    for (DecodeEmitter &emitter : emitters) {
      emitter.emit(store.getValue());
      emitter.emit(store.getOffset());
    }
  }
  kernel.ifThen(b.compare(Builder::Predicate::ult, tile, tiles), [&] {
    for (StoreOp store : direct)
      for (DecodeEmitter &emitter : emitters)
        emitter.emitStore(store);
  });
  staged.flush(b.sub(tiles, firstTile));
}

/// A work item is a block with a tile for each thread. Blocks of ragged elements come last.
void scheduleForGpu(ScheduledKernel &kernel, const Tiling &tiling) {
  Builder &b = kernel.b;
  int64_t threads = kernel.machine.blockThreads;
  Value block = kernel.toIndex(BlockIdOp::create(b));
  Value thread = kernel.toIndex(ThreadIdOp::create(b));
  IndexExpr wholeBlocks = tiling.whole.tileCount().ceilDiv(threads), work = wholeBlocks;
  auto whole = [&] { emitBlockOfTiles(kernel, tiling.whole, b.mul(block, threads), thread); };
  auto ragged = [&] {
    if (!tiling.ragged)
      return;
    Value element = b.add(b.mul(b.sub(block, kernel.emit(wholeBlocks)), threads), thread);
    kernel.ifThen(kernel.isBelow(element, tiling.ragged->tileCount()),
                  [&] { emitTile(kernel, *tiling.ragged, element); });
    work = work + tiling.ragged->tileCount().ceilDiv(threads);
  };
  kernel.ifThen(kernel.isBelow(block, wholeBlocks), whole, ragged);
  kernel.finish(work, tiling.whole.tileSize() * threads);
}

} // namespace

void scheduleMap(ScheduledKernel &kernel) {
  Tiling tiling = planTiles(kernel, kernel.map);
  if (kernel.machine.isGpu())
    scheduleForGpu(kernel, tiling);
  else
    scheduleForCpu(kernel, tiling);
}

} // namespace fly
