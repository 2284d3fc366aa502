// A code book's entry may hold several small integers, and a shared byte their signs. A GPU looks
// each entry up once, in a table of its own whose bytes one mask turns into pairs of 16-bit floats.
#pragma once

#include "Decode/LaneMasks.h"
#include "Decode/WideEntries.h"

namespace fly {

class EntryPairs {
public:
  EntryPairs(DecodeEmitter &emitter, Value value, FloatType format);

  /// Whether the value is such integers as floats.
  explicit operator bool() const { return !table.empty(); }
  /// A word for each two lanes.
  SmallVector<Value> emit() const;

private:
  /// What the value is but for its signs, or null.
  Value withoutSigns(Value integer);
  bool findSigns(Value condition);
  void tabulate();
  Value emitSigns(unsigned lane) const;

  DecodeEmitter &emitter;
  FloatType format;
  std::optional<WideEntries> entries;
  /// Where it holds, a lane is negated. With no shared value, the bits are those of `storedSigns`.
  std::optional<SharedBits> signs;
  std::optional<Field> storedSigns;
  /// Its bytes count up from `least`, and lanes that make a pair lie 16 bits apart.
  SmallVector<APInt> table;
  int64_t least = 0;
};

} // namespace fly
