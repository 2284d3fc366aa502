// An operand of a GPU's narrow instruction, as words of codes. The four bytes of a word are worked
// on together.
#pragma once

#include "Decode/NarrowFactor.h"

namespace fly {

class NarrowWords {
public:
  /// The factor's zero point goes into the codes, and they must then be values of `element`.
  NarrowWords(NarrowFactor factor, Type element);

  /// As `TermPlan::order`.
  SmallVector<int64_t> cheapestOrder(DecodeEmitter &terms) const;
  /// Of a code in memory, or a guess.
  unsigned storedBits(DecodeEmitter &terms) const;
  /// The codes of all lanes end to end, as a vector of `i32`.
  Value emit(DecodeEmitter &terms) const;

  NarrowFactor factor;
  Type element;

private:
  Value emitRamp(DecodeEmitter &terms, NarrowFactor::Ramp ramp) const;
  Value emitPacked(DecodeEmitter &terms) const;

  /// One code, in the prologue.
  Value byte;
};

} // namespace fly
