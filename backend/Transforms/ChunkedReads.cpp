#include "Transforms/ChunkedReads.h"

#include "Transforms/Transforms.h"

namespace fly {

int64_t chunksFor(int64_t bytes, int64_t alignment) {
  return llvm::divideCeilSigned(kChunkBytes - alignment + bytes, kChunkBytes);
}

Value readByChunks(Builder &b, ReadFieldsOp read, int64_t start, int64_t bytes) {
  int64_t alignment = read.getAlignment(), element = elementBytes(read.getPointer());
  auto chunkOf = [&](int64_t byte) {
    Value offset = b.add(read.getOffset(), llvm::divideFloorSigned(byte, element));
    return b.bitAnd(offset, -kChunkBytes / element);
  };
  SmallVector<Value> words;
  for (int64_t chunk = 0; chunk < chunksFor(bytes, alignment); ++chunk) {
    // A chunk that is needed only at some addresses repeats the one before at the others.
    bool isCertain = chunk * kChunkBytes < bytes;
    auto load = ReadOp::create(b, Builder::withLanes(b.getI32Type(), kChunkBytes / 4),
                               read.getPointer(), chunkOf(isCertain ? start : start + bytes - 1),
                               isCertain ? chunk * kChunkBytes : 0, kChunkBytes);
    load->setAttr(kChunksAttribute, b.getUnitAttr());
    for (unsigned word = 0; word < kChunkBytes / 4; ++word)
      words.push_back(b.lane(load, word));
  }

  Value skipped = b.add(b.mul(b.resize(read.getOffset(), 32), element), start);
  for (size_t step = kChunkBytes / 2; step >= std::max<size_t>(alignment, 4); step /= 2) {
    Value skips = b.compare(Builder::Predicate::ne, b.bitAnd(skipped, int64_t(step)), 0);
    for (size_t word = 0; word + step / 4 < words.size(); ++word)
      words[word] = b.select(skips, words[word + step / 4], words[word]);
  }
  if (alignment < 4)
    for (size_t word = 0; word < words.size(); ++word)
      words[word] = LLVM::FshrOp::create(b, words[std::min(word + 1, words.size() - 1)],
                                         words[word], b.shiftLeft(skipped, 3));
  return b.fromLanes(ArrayRef(words).take_front(llvm::divideCeil(bytes, 4)));
}

} // namespace fly
