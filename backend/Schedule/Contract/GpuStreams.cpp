#include "Schedule/Contract/GpuStreams.h"

#include "Schedule/Contract/Staging.h"

namespace fly {
namespace {

using Predicate = Builder::Predicate;
constexpr unsigned kSumsInPiece = 4;

} // namespace

void GpuStreams::locateBlock(const IndexExpr &block) {
  Builder &b = kernel.b;
  int64_t streams = product.streams();
  // A stream waits only for later ones, which are then blocks that have started before it.
  stream = named(IndexExpr(streams - 1) - block, streams);
  IndexExpr tiles = rowBlocks() * panels();
  Value rounds = kernel.emit(tiles.floorDiv(streams));
  Value isEven = kernel.isBelow(kernel.emit(tiles.mod(streams)), 1);
  wholeRounds = b.select(isEven, rounds, b.sub(b.binary<arith::MaxUIOp>(rounds, 1), 1));
  wholeTurns = b.mul(wholeRounds, turns());

  Value dealt = b.mul(b.sub(kernel.emit(tiles), b.mul(wholeRounds, streams)), turns());
  int64_t grain = blocking.grainOf(turns());
  run = b.mul(b.binary<arith::DivUIOp>(b.add(dealt, streams * grain - 1), streams * grain), grain);
  Value earlier = b.binary<arith::MinUIOp>(b.mul(run, kernel.emit(stream)), dealt);
  Value own = b.binary<arith::MinUIOp>(run, b.sub(dealt, earlier));
  turnsOfBlock = kernel.bindCounter(b.add(wholeTurns, own), tiles * turns() + 1);
  Value reach = b.add(b.binary<arith::RemUIOp>(earlier, turns()), own);
  tilesOfBlock = b.add(wholeRounds, b.binary<arith::DivUIOp>(b.add(reach, turns() - 1), turns()));
}

Turn GpuStreams::turnAt(const IndexExpr &number) const {
  Builder &b = kernel.b;
  int64_t streams = product.streams();
  Value count = kernel.emit(number), own = kernel.emit(stream);
  Value isWhole = b.compare(Predicate::ult, count, wholeTurns);
  Value position = b.select(isWhole, count, b.add(count, b.mul(run, own)));
  Value round = b.binary<arith::DivUIOp>(position, turns());
  Value whole = b.add(b.mul(round, streams), own);
  Value tile = b.select(isWhole, whole, b.add(round, b.mul(wholeRounds, streams - 1)));
  // Neighbouring streams share a panel, so few panels are in use at once.
  Indices at =
      delinearize(kernel.bindCounter(tile, panels() * rowBlocks()), {panels(), rowBlocks()});
  return {number, kernel.bindCounter(b.sub(position, b.mul(round, turns())), turns()), 0,
          named(at[1], rowBlocks()), named(at[0], panels())};
}

Turn GpuStreams::after(const Turn &first, const IndexExpr &count) const {
  Turn turn = first;
  turn.ofBlock = named(first.ofBlock + count, turnsOfBlock);
  turn.ofOutputs = named(first.ofOutputs + count, turns());
  return turn;
}

/// The sums lie by stream, then by piece and by thread.
Value GpuStreams::placeOfSums(const IndexExpr &ofStream) const {
  return kernel.emit(ofStream * (threads() * sumTiles() * unit.sumsPerLane) +
                     thread * kSumsInPiece);
}

int64_t GpuStreams::displacementOf(size_t piece) const {
  return static_cast<int64_t>(piece) * threads() * kSumsInPiece * kSumBytes;
}

void GpuStreams::handOver(ArrayRef<Value> sums) const {
  Builder &b = kernel.b;
  Value offset = placeOfSums(stream);
  size_t piece = 0;
  for (Value tile : sums)
    for (unsigned first = 0; first < unit.sumsPerLane; first += kSumsInPiece)
      WriteOp::create(b, b.asBits(b.slice(tile, first, kSumsInPiece)), product.splitSums(), offset,
                      displacementOf(piece++), kSumsInPiece * kSumBytes);
  PublishOp::create(b, product.stagedActivations(), flagOf(product, plan, unit, stream),
                    IntegerAttr());
}

SmallVector<Value> GpuStreams::takeOver(Value missing, ArrayRef<Value> sums) const {
  Builder &b = kernel.b;
  Value step = b.binary<arith::MaxUIOp>(run, 1);
  Value others = b.binary<arith::DivUIOp>(b.add(missing, b.sub(step, 1)), step);
  Value next = kernel.emit(stream + 1), end = b.add(next, others);
  return kernel.loop(next, end, 1, sums, [&](Value counter, ValueRange soFar) {
    IndexExpr other = kernel.bindCounter(counter, product.streams());
    AwaitPublishedOp::create(b, product.stagedActivations(), flagOf(product, plan, unit, other),
                             IntegerAttr());
    Value offset = placeOfSums(other);
    size_t piece = 0;
    return llvm::map_to_vector(soFar, [&](Value tile) {
      SmallVector<Value> pieces;
      for (unsigned first = 0; first < unit.sumsPerLane; first += kSumsInPiece)
        pieces.push_back(ReadOp::create(b, Builder::withLanes(b.getI32Type(), kSumsInPiece),
                                        product.splitSums(), offset, displacementOf(piece++),
                                        kSumsInPiece * kSumBytes, /*early=*/true));
      return b.plus(tile, b.bitcast(b.concatenate(pieces), product.sumType()));
    });
  });
}

void GpuStreams::emitTiles(Multiply multiply, Finish finish) const {
  Builder &b = kernel.b;
  Value zero = kernel.emit(0);
  kernel.loop(zero, tilesOfBlock, 1, zero, [&](Value, ValueRange done) {
    Turn first = turnAt(kernel.bindCounter(done.front(), turnsOfBlock));
    Value inTile = kernel.emit(IndexExpr(turns()) - first.ofOutputs);
    Value inBlock = kernel.emit(turnsOfBlock - first.ofBlock);
    Value count = b.binary<arith::MinUIOp>(inTile, inBlock);
    SmallVector<Value> sums = multiply(first, kernel.bindCounter(count, turns() + 1));
    b.ifThen(b.compare(Predicate::eq, count, inBlock), [&] { admitNext(); });
    kernel.ifThen(
        b.compare(Predicate::eq, inTile, turns()),
        [&] { finish(cornerOf(first), takeOver(b.sub(inTile, count), sums)); },
        [&] { handOver(sums); });
    return SmallVector<Value>{b.add(done.front(), count)};
  });
}

} // namespace fly
