// A code book's entry may hold several weights, which neighbouring lanes take apart. Each entry is
// then looked up once, and the entries are laid end to end.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

class WideEntries {
public:
  WideEntries(DecodeEmitter &emitter, Value value);

  /// Whether the lanes of the value are the pieces of such entries, in order.
  explicit operator bool() const { return lookup != nullptr; }
  Value emit() const;

  LookupOp getLookup() const { return lookup; }
  /// The pieces of an entry.
  unsigned count() const { return pieces; }
  /// What another table has in the places of the lanes' entries.
  Value emitEntries(ArrayRef<APInt> table) const;

private:
  bool isSameForPieces(Value value, DenseSet<Value> &seen);

  DecodeEmitter &emitter;
  LookupOp lookup;
  unsigned bits = 0, pieces = 0;
};

} // namespace fly
