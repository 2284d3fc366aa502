// A condition may come from one small code that all lanes share, as eight signs do from a byte.
// A CPU with no mask registers then loads the whole mask from a table with a row for each code.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

/// In each lane, one of the lowest eight bits of `shared ^ flip`.
struct SharedBits {
  Value shared;
  SmallVector<unsigned> positions;
  uint8_t flip = 0;
};

class LaneMasks {
public:
  LaneMasks(DecodeEmitter &emitter, Value value);

  /// None unless the condition is such bits.
  static std::optional<SharedBits> bitsOf(DecodeEmitter &emitter, Value condition);

  /// Whether the value is such a condition.
  explicit operator bool() const { return !rows.empty(); }
  Value emit();

private:
  explicit LaneMasks(DecodeEmitter &emitter) : emitter(emitter), analysis(emitter.analysis) {}

  /// The one value that the lanes share and that is no constant, or null.
  Value findShared(Value condition);
  /// The earliest small code that `shared` is a function of, or null.
  Value findCode(Value shared);
  void tabulate(Value condition);

  DecodeEmitter &emitter;
  LaneAnalysis &analysis;
  std::optional<TablePlan> plan;
  /// Those that differ between the lanes.
  SmallVector<Value> constants;
  SmallVector<APInt> rows;
};

} // namespace fly
