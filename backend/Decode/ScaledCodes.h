// Weights for a chip that converts small codes by itself, but has no arithmetic in bfloat16.
//
// Most decodes are a function of a code, times a scale, plus an offset. The function becomes one
// conversion or one lookup, and all that the lanes share folds into one multiply-add in float32.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

class ScaledCodes {
public:
  ScaledCodes(DecodeEmitter &emitter, Value weight);

  /// Whether the weight has this form.
  explicit operator bool() const { return bool(source); }
  /// Whether its codes are a small float that the chip knows.
  bool isNative() const { return source && source->isNative; }

  /// The weights in their carrier type.
  Value emit();
  /// Whether what was emitted has steps that overflow before the weights do.
  bool mayOverflow() const { return overflows; }

private:
  /// `scale * table[code ^ flip] + offset - zero`; with no table, a lookup of `value` itself.
  struct Source {
    Value value;
    CodeTable codes;
    std::optional<CodeFormat> format;
    bool isNative = false;
    uint32_t flip = 0;
    double scale = 1, offset = 0;
    Value zero;
  };

  /// `values * scale + offset`, where null is 1 or 0.
  struct Affine {
    Value values, scale, offset;
    /// Whether the offset is a small whole number, whose product with a 16-bit float is exact.
    bool hasShortOffset = false;
  };

  std::optional<Source> findSource(Value value);
  std::optional<Source> findConverted(const CodeTable &table);
  SmallVector<int64_t> convertedOrder();
  Affine emitSource();
  Affine apply(Affine affine, Operation *op);
  Value negate(Value number);
  Value evaluate(const Affine &affine);
  Value fma(Value left, Value right, Value addend);
  Value roundToBFloat(Value values);

  DecodeEmitter &emitter;
  Builder &b;
  Value weight;
  std::optional<Source> source;
  /// From the weight back to the source.
  SmallVector<Operation *> steps;
  bool overflows = false;
};

} // namespace fly
