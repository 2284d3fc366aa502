// A GPU has under five instructions for each 4-bit weight before the decode, not the memory, sets
// its speed. These are the sequences that fit. Each is chosen from the values that a code gives,
// and only where it gives the very values of the decode as written.
//
// A word that holds two codes 16 bits apart is two 16-bit floats after one mask: under a fixed
// exponent a code is its own value, plus a constant. Zero points and scales then apply to both at
// once. What is not exact in 16 bits takes the same trick in float32, or the emitter's tables.
#pragma once

#include "Decode/ScaledCodes.h"

namespace fly {

class WeightEmitter {
public:
  /// `weight` is an `f32` or a 16-bit float.
  WeightEmitter(DecodeEmitter &emitter, Value weight);

  /// The order of the lanes that is cheapest to decode, as `TermPlan::order`.
  SmallVector<int64_t> cheapestOrder();
  bool decodesPairs() const { return bool(pairs); }
  /// Whether that takes two multiply-adds for the scale.
  bool hasLongScale() const { return isLongScale; }
  /// The bits of a code, or a guess.
  unsigned storedBits();
  /// The bits of all lanes, as a vector of `i32`.
  Value emitWords();
  /// Whether what was emitted may not be finite, though the weights are.
  bool mayOverflow() const { return guardsScale || scaled.mayOverflow(); }
  /// Whether that may come to hold, or a subnormal weight be cut short.
  bool mayTakeShortcuts() const { return pairs ? guardsScale : bool(scaled); }
  /// Whether a subnormal weight would be cut short, and not rounded.
  bool cutsSubnormals() const {
    return scaled && !pairs && format.isBF16() && !emitter.kernel.machine.roundsToBFloat;
  }

  /// Pairs of codes, and two `f32`s that the lanes share. The offset may be null.
  struct Factored {
    Value codes, scale, offset;
  };
  /// Has the pairs be the codes of `scale * code + offset`, if the weight is a rounding of that.
  bool factor();
  /// Any other weight is its own code. A sum of these that is not finite must be redone.
  Factored emitFactored();

private:
  using Words = SmallVector<Value>;
  /// Emits a value that has been found to be possible. Null if it is not.
  using Recipe = std::function<Words()>;

  /// The value `base + step * (entry ^ flip) - zero`, where the lanes share the integer `zero`.
  struct Ramp {
    CodeTable table;
    Value zero;
    Interval zeroRange;
    uint32_t flip = 0;
    double base = 0, step = 0;
  };

  /// Codes in a word: one, or one in each half. The other bits are junk.
  struct Codes {
    Value word;
    unsigned offset;
  };

  /// Values of the prologue. With an offset, the codes are a ramp.
  struct Factors {
    Value scale, offset;
    bool subtracts = false;
    std::optional<Ramp> ramp;
  };

  bool canBeCentred(const Ramp &ramp);
  Value guarded(Value emitted, bool isSafe);

  Recipe pairsOf(Value value);
  Recipe pairsOfArithmetic(Operation *op);
  Recipe pairsOfLongScale(Operation *op);
  Recipe movedBits(const CodeTable &table);
  void defineRampInFloats();

  std::optional<Ramp> findRamp(Value value, FloatType type);
  /// Less `centre`, an `f32` that has been emitted.
  Words emitRamp(const Ramp &ramp, FloatType type, Value centre = {});
  SmallVector<Codes> emitCodes(const CodeTable &table, unsigned perWord, unsigned maxOffset);
  Value splat(Value real);
  Value splat(double number) { return splat(b.real(weight.getType(), number)); }
  Value fma(Value left, Value right, Value addend);

  DecodeEmitter &emitter;
  LaneAnalysis &analysis;
  Builder &b;
  Value weight;
  FloatType format;
  ScaledCodes scaled;
  /// The whole weight in pairs, if the chip and the decode allow it.
  Recipe pairs;
  /// Whether the pairs are NaN where their scale is tiny.
  bool guardsScale = false;
  bool isLongScale = false;
  std::optional<Factors> factors;
};

} // namespace fly
