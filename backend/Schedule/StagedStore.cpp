#include "Schedule/StagedStore.h"

namespace fly {
namespace {

constexpr int64_t kPieceBytes = 16;
/// The pieces in one row of the shared memory's banks.
constexpr int64_t kPiecesInRow = 8;
constexpr int64_t kMaxSharedBytes = 20 << 10;

} // namespace

int64_t StagedStores::allocate(int64_t bytes) {
  sharedBytes += bytes;
  return kernel.reserveShared(bytes);
}

/// Each row is rotated by its number, which spreads strided slots over all banks.
Value StagedStores::slotAddress(Value slot) {
  Builder &b = kernel.b;
  Value row = b.binary<arith::DivUIOp>(slot, kPiecesInRow);
  return b.mul(b.bitXor(slot, b.bitAnd(row, kPiecesInRow - 1)), kPieceBytes);
}

bool StagedStores::tryStage(StoreOp store, std::deque<DecodeEmitter> &runs) {
  Builder &b = kernel.b;
  int64_t bytes = elementBytes(store.getBuffer()), perPiece = kPieceBytes / bytes;
  int64_t threads = kernel.machine.blockThreads, lanes = runs.front().analysis.lanes;
  const std::optional<LaneIndex> &first = runs.front().analysis.of(store.getOffset()).index;
  if (!first || lanes % perPiece != 0 ||
      sharedBytes + threads * lanes * std::ssize(runs) * bytes > kMaxSharedBytes)
    return false;

  // By displacement: the run and first lane of each piece.
  std::map<int64_t, std::pair<DecodeEmitter *, int64_t>> pieces;
  for (DecodeEmitter &run : runs) {
    const std::optional<LaneIndex> &index = run.analysis.of(store.getOffset()).index;
    if (!index || index->base != first->base ||
        ScheduledKernel::alignmentOf(store.getBuffer(), (*index)[0]) < kPieceBytes)
      return false;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      if (index->offsets[lane] != index->offsets[0] + lane)
        return false;
      if (lane % perPiece == 0)
        pieces[index->offsets[lane] * bytes] = {&run, lane};
    }
  }
  if (!pieces.contains(pieces.begin()->first + kPieceBytes))
    return false;

  Value offset = runs.front().emit(first->base);
  int64_t offsetBytes = elementBits(offset.getType()) / 8;
  Staged &result =
      staged.emplace_back(kernel.argument(store.getBuffer()), allocate(threads * offsetBytes));
  WriteOp::create(b, offset, kernel.shared, b.mul(thread, offsetBytes), result.offsets,
                  offsetBytes);
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    int64_t displacement = piece->first, count = 1;
    while (pieces.contains(displacement + count * kPieceBytes))
      ++count;
    int64_t start = allocate(threads * count * kPieceBytes);
    result.chunks.push_back({start, count, displacement});
    for (int64_t position = 0; position < count; ++position, ++piece) {
      auto [run, lane] = piece->second;
      Value words = b.regroup(b.slice(run->storedBits(store), lane, perPiece), 32);
      WriteOp::create(b, words, kernel.shared, slotAddress(b.add(b.mul(thread, count), position)),
                      start, kPieceBytes);
    }
  }
  return true;
}

void StagedStores::flush(Value activeThreads) {
  Builder &b = kernel.b;
  if (!staged.empty())
    BarrierOp::create(b);
  Type offsetType = thread.getType(), words = Builder::withLanes(b.getI32Type(), kPieceBytes / 4);
  int64_t offsetBytes = elementBits(offsetType) / 8, threads = kernel.machine.blockThreads;
  for (const Staged &output : staged) {
    for (const Chunk &chunk : output.chunks) {
      for (int64_t turn = 0; turn < chunk.pieceCount; ++turn) {
        Value slot = b.add(thread, turn * threads);
        Value owner = b.binary<arith::DivUIOp>(slot, chunk.pieceCount);
        Value piece =
            ReadOp::create(b, words, kernel.shared, slotAddress(slot), chunk.start, kPieceBytes);
        Value offset = ReadOp::create(b, offsetType, kernel.shared, b.mul(owner, offsetBytes),
                                      output.offsets, offsetBytes);
        Value within = b.mul(b.binary<arith::RemUIOp>(slot, chunk.pieceCount),
                             kPieceBytes / elementBytes(output.pointer));
        b.ifThen(b.compare(Builder::Predicate::ult, owner, activeThreads), [&] {
          WriteOp::create(b, piece, output.pointer, b.add(offset, within), chunk.displacement,
                          kPieceBytes);
        });
      }
    }
  }
}

} // namespace fly
