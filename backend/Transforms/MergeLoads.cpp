#include "Transforms/ChunkedReads.h"
#include "Transforms/Transforms.h"

#include <set>

namespace fly {
namespace {

int64_t byteOf(int64_t bit) { return llvm::divideFloorSigned(bit, 8); }

struct Piece {
  int64_t bytes;
  Value value;
};
/// By first byte.
using Pieces = std::map<int64_t, Piece>;

std::set<int64_t> bytesOf(ArrayRef<ReadFieldsOp> reads) {
  std::set<int64_t> bytes;
  for (ReadFieldsOp read : reads)
    for (int64_t position : read.getPositions())
      for (int64_t byte = byteOf(position); byte <= byteOf(position + read.getWidth() - 1); ++byte)
        bytes.insert(byte);
  return bytes;
}

/// Covers the bytes with wide reads: their sizes, by first byte. A read may take bytes between
/// needed ones, but none before the first or after the last: only those surely are the tensor's.
std::map<int64_t, int64_t> planReads(const std::set<int64_t> &needed, int64_t alignment,
                                     const Machine &machine) {
  constexpr int64_t kLongRun = 16;
  std::map<int64_t, int64_t> reads;
  for (auto next = needed.begin(); next != needed.end();) {
    int64_t start = *next;
    auto isWorthwhile = [&](int64_t bytes) {
      return std::gcd(alignment, start) >= std::min<int64_t>(bytes, machine.accessAlignment) &&
             start + bytes - 1 <= *needed.rbegin() &&
             *needed.lower_bound(start + bytes / 2) < start + bytes;
    };
    // A CPU would have to shuffle the gaps between long runs away.
    int64_t run = 1;
    while (needed.contains(start + run))
      ++run;
    int64_t bytes = machine.isGpu() || run < kLongRun
                        ? machine.widestAccess
                        : std::min<int64_t>(llvm::bit_floor<uint64_t>(run), machine.widestAccess);
    while (bytes > 1 && !isWorthwhile(bytes))
      bytes /= 2;
    reads[start] = bytes;
    next = needed.lower_bound(start + bytes);
  }
  return reads;
}

/// Takes the stretches that are better read by chunks out of `needed`.
Pieces readChunks(ReadFieldsOp first, std::set<int64_t> &needed, const Machine &machine) {
  constexpr int64_t kLeastSaved = 4;
  int64_t alignment = first.getAlignment();
  // Elsewhere neighbouring lanes read neighbouring bytes, which touches few lines.
  if (!first->hasAttr(kChunksAttribute) || !first->getParentOp()->hasAttr(kPrefetchAttribute) ||
      alignment >= machine.accessAlignment)
    return {};
  Builder b(first);
  Pieces pieces;
  for (auto begin = needed.begin(), end = begin; begin != needed.end(); begin = end) {
    end = std::adjacent_find(begin, needed.end(),
                             [](int64_t byte, int64_t next) { return next - byte > kChunkBytes; });
    end = end == needed.end() ? end : std::next(end);
    int64_t start = *begin & -alignment, bytes = *std::prev(end) + 1 - start;
    if (std::ssize(planReads({begin, end}, alignment, machine)) <
        chunksFor(bytes, alignment) + kLeastSaved)
      continue;
    Value words = readByChunks(b, first, start, bytes);
    pieces[start] = {totalBits(words.getType()) / 8, words};
    needed.erase(begin, end);
  }
  return pieces;
}

Pieces readPieces(ReadFieldsOp first, std::set<int64_t> needed, const Machine &machine) {
  Pieces pieces = readChunks(first, needed, machine);
  Builder b(first);
  for (auto [start, bytes] : planReads(needed, first.getAlignment(), machine)) {
    Type type =
        bytes < 4 ? b.getIntegerType(bytes * 8) : Builder::withLanes(b.getI32Type(), bytes / 4);
    pieces[start] = {bytes, ReadOp::create(b, type, first.getPointer(), first.getOffset(), start,
                                           std::gcd<int64_t>(first.getAlignment(), start))};
  }
  return pieces;
}

void replaceWithUnpack(ReadFieldsOp read, const Pieces &pieces) {
  auto pieceAt = [&](int64_t byte) { return std::prev(pieces.upper_bound(byte)); };
  // By first byte: where a piece starts once the used ones lie end to end.
  std::map<int64_t, int64_t> packedStart;
  SmallVector<Value> used;
  int64_t packedBytes = 0;
  for (int64_t byte : bytesOf(read)) {
    auto &[start, piece] = *pieceAt(byte);
    if (packedStart.try_emplace(start, packedBytes).second) {
      used.push_back(piece.value);
      packedBytes += piece.bytes;
    }
  }
  auto positions = llvm::map_to_vector(read.getPositions(), [&](int64_t position) {
    int64_t start = pieceAt(byteOf(position))->first;
    return position + (packedStart[start] - start) * 8;
  });
  Builder b(read);
  read.replaceAllUsesWith(
      UnpackOp::create(b, read.getType(), used, positions, read.getWidth()).getResult());
  read.erase();
}

} // namespace

void mergeLoads(KernelOp kernel, const Machine &machine) {
  // A GPU thread picks fields from any register at the same cost, so all its reads from one place
  // merge. A CPU does better to load each vector's bytes by themselves.
  llvm::MapVector<std::tuple<void *, Value, Value>, SmallVector<ReadFieldsOp>> groups;
  kernel.walk([&](ReadFieldsOp read) {
    void *scope = machine.isGpu() ? static_cast<void *>(read->getBlock()) : read.getOperation();
    groups[{scope, read.getPointer(), read.getOffset()}].push_back(read);
  });
  for (auto &[place, reads] : groups) {
    Pieces pieces = readPieces(reads.front(), bytesOf(reads), machine);
    for (ReadFieldsOp read : reads)
      replaceWithUnpack(read, pieces);
  }
  cleanUp(kernel);
}

} // namespace fly
