// A code book's entry may hold several weights, which neighbouring lanes take apart. A CPU then
// looks each entry up once, and lays the entries end to end.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

class WideEntries {
public:
  WideEntries(DecodeEmitter &emitter, Value value);

  /// Whether the lanes of the value are the pieces of such entries, in order.
  explicit operator bool() const { return lookup != nullptr; }
  Value emit();

private:
  bool isSameForPieces(Value value, DenseSet<Value> &seen);

  DecodeEmitter &emitter;
  LookupOp lookup;
  unsigned bits = 0, pieces = 0;
};

} // namespace fly
