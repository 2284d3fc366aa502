// A GPU has no vectors, so a code that is put together from several planes of bits would cost a
// shift and a mask for each plane and lane. But bytes do not disturb each other under bitwise ops,
// so four lanes can share a word: `low & 15 | (high >> s & 3) << 4` is then five ops for all four.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

constexpr int64_t kEachByte = 0x01010101;

class ByteLanes {
public:
  /// For the sake of its words, it `takesOneField` too.
  ByteLanes(DecodeEmitter &emitter, Value code, bool takesOneField = false);

  /// Whether the code fits a byte, and is more than one field but only a little bitwise arithmetic.
  explicit operator bool() const { return bool(recipe); }
  /// A vector of `i32`.
  Value emitWords() { return recipe(); }
  /// The first bit of each lane in those words.
  SmallVector<int64_t> positions() const;
  /// As `DecodeEmitter::emit` gives it.
  Value emit();

private:
  /// Emits the low byte of each lane. Null if that is not possible.
  using Recipe = std::function<Value()>;

  Recipe bytesOf(Value value);
  Recipe bytesOfShift(Operation *op);
  Recipe bytesOfFields(const FieldLayout &layout);
  Recipe bytesOfQuad(const Field &field, ArrayRef<unsigned> lanes);
  unsigned activeBits(Value value) const;
  Value inEachByte(Value number);

  DecodeEmitter &emitter;
  LaneAnalysis &analysis;
  Builder &b;
  Value code;
  /// The lanes as they lie in the words, which the first field decides.
  SmallVector<unsigned> order;
  int opsLeft = 24;
  Recipe recipe;
};

} // namespace fly
