#include "Dialect/Builder.h"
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

/// Covers the bytes with wide reads. A read may take bytes between needed ones, but none before the
/// first or after the last: only those are sure to belong to the tensor.
Pieces readPieces(ReadFieldsOp first, const std::set<int64_t> &needed, const Machine &machine) {
  Builder b(first);
  Pieces pieces;
  for (auto next = needed.begin(); next != needed.end();) {
    int64_t start = *next, alignment = std::gcd<int64_t>(first.getAlignment(), start);
    auto isWorthwhile = [&](int64_t bytes) {
      return alignment >= std::min<int64_t>(bytes, machine.accessAlignment) &&
             start + bytes - 1 <= *needed.rbegin() &&
             *needed.lower_bound(start + bytes / 2) < start + bytes;
    };
    int64_t bytes = machine.widestAccess;
    while (bytes > 1 && !isWorthwhile(bytes))
      bytes /= 2;
    Type type =
        bytes < 4 ? b.getIntegerType(bytes * 8) : Builder::withLanes(b.getI32Type(), bytes / 4);
    pieces[start] = {
        bytes, ReadOp::create(b, type, first.getPointer(), first.getOffset(), start, alignment)};
    next = needed.lower_bound(start + bytes);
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
