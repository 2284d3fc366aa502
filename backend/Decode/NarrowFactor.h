// Finds whether an operand of a product is a small integer or a narrow float, times a scale that
// neighbouring terms share. It asks what values a code gives, and never how they were spelled.
//
// Take `(d * sub) * (byte & 15) - dmin * m`. Back from the result, the subtraction and the
// multiplication each have one side that all of a group's terms share. What is left has 16 values,
// all whole. So the nibble is the code, `d * sub` the scale and `-dmin * m` the offset.
#pragma once

#include "Decode/DecodeEmitter.h"

namespace fly {

/// `(entries[code] - zero) * scale + offset`. The values are in the operand's prologue, and those
/// that are null are 0 or 1.
struct NarrowFactor {
  /// The entries are `(code ^ flip) + base`.
  struct Ramp {
    int64_t flip, base;
  };

  /// Of whole entries.
  Interval range() const;
  std::optional<Ramp> ramp() const;
  /// Builds an `i8` in the prologue: the low bits of the entry, less `bias`.
  Value byteLess(int64_t bias) const;

  /// The prologue's terminator.
  Operation *end = nullptr;
  /// An `i8`.
  Value code;
  /// Whole numbers, or the bits of a narrow float. None where that code cannot occur.
  SmallVector<std::optional<int64_t>> entries;
  /// Whether the entries are OCP's bits, whose -0 and NaNs an FNUZ type has elsewhere.
  bool isOcpAsFnuz = false;
  Value zero;
  Interval zeroRange;
  /// Both `f32`.
  Value scale, offset;
  /// If set, the scale is `unit` times this E8M0 byte's power of two.
  Value exponent;
  double unit = 1;
};

class FactorFinder {
public:
  /// The probe has some neighbouring terms of the prologue that yields `operand`.
  FactorFinder(DecodeEmitter &probe, Region &prologue, Value operand, Type storage);

  /// With entries that lie less than 256 apart.
  std::optional<NarrowFactor> asIntegers();
  std::optional<NarrowFactor> asFloats(FloatType type);

private:
  /// A value that the operand follows from by so many of the steps.
  struct Source {
    CodeTable table;
    Value zero;
    size_t steps;
  };

  void addSources(Value value);
  void addIntegerSources(Value integer, bool isSigned, bool takesZero);
  std::optional<CodeTable> tableOfRange(Value integer, bool isSigned);
  bool skipsRoundingsSafely(size_t count);
  bool canLookUp(const NarrowFactor &factor) const;
  NarrowFactor finish(NarrowFactor factor, const Source &source, double unit);
  Value exponentOf(Value scale);

  DecodeEmitter &probe;
  LaneAnalysis &analysis;
  Operation *end;
  /// From the operand back. Each has one operand that the terms do not share.
  SmallVector<Operation *> steps;
  std::vector<Source> sources;
};

} // namespace fly
