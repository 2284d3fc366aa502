// What the scalar body of a kernel computes in each lane of a vector, as far as that is known
// before any data is read.
//
// Take `select(k % 2 == 0, b & 15, b >> 4)` with `b = bytes[k / 2]`, and lanes k = 32*t + 0..31.
// The condition is a constant in every lane. `b` is, in lane i, the 8 bits at 8*(i/2) past byte
// 16*t. Masks, shifts and the select only move those bits, so the result is the 4 bits at 4*i:
// one field of one 16-byte load, however the user spelled it.
#pragma once

#include "Analysis/ValueFacts.h"

#include <deque>

namespace fly {

/// One item for each lane, or a single one that all lanes share.
template <typename T>
class PerLane {
public:
  PerLane() = default;
  explicit PerLane(SmallVector<T, 1> all) : items(std::move(all)) {
    if (!items.empty() && llvm::all_equal(items))
      items.truncate(1);
  }
  static PerLane build(size_t lanes, auto itemOf) {
    return PerLane(llvm::map_to_vector<1>(llvm::seq(lanes), itemOf));
  }

  const T &operator[](size_t lane) const { return items[isUniform() ? 0 : lane]; }
  size_t size() const { return items.size(); }
  bool isUniform() const { return items.size() == 1; }
  ArrayRef<T> all() const { return items; }
  bool operator==(const PerLane &) const = default;

private:
  SmallVector<T, 1> items;
};

/// An integer that is a shared expression plus a constant in each lane.
struct LaneIndex {
  /// Has no constant term.
  IndexExpr base;
  PerLane<int64_t> offsets;

  /// None if the lanes differ by more than constants.
  static std::optional<LaneIndex> of(ArrayRef<IndexExpr> lanes);
  IndexExpr operator[](size_t lane) const { return base + offsets[lane]; }
  Interval range() const;
  bool operator==(const LaneIndex &) const = default;
};

/// Where one bit comes from: a constant, or a position in memory past an origin.
struct BitSource {
  static constexpr int kConstant = -1;
  int64_t origin : 16;
  int64_t position : 48;
  bool operator==(const BitSource &) const = default;
};
using LaneBits = PerLane<SmallVector<BitSource, 8>>;

/// An element of a tensor that bit positions are counted from.
struct Origin {
  Value buffer;
  IndexExpr offset;
};

/// Consecutive bits of a value that every lane takes from consecutive bits of memory.
struct Field {
  int origin;
  unsigned firstBit, width;
  PerLane<int64_t> positions;
};

/// A value as fields of memory laid over constant bits.
struct FieldLayout {
  SmallVector<Field, 2> fields;
  PerLane<APInt> constantBits;

  unsigned usedBits() const;
};

struct LaneInfo {
  /// Whether all lanes hold the same value.
  bool uniform = false;
  /// An operand that the value equals, as the chosen side of a decided select does.
  Value alias;
  std::optional<PerLane<APInt>> constant;
  /// The exact value, read as signed.
  std::optional<LaneIndex> index;
  /// Whether `index` only names the value, with a variable of its own.
  bool opaque = false;
  std::optional<LaneBits> bits;

  bool hasStructure() const { return index && !opaque; }
};

/// What the analyses of one kernel share.
struct LaneContext {
  explicit LaneContext(KernelOp kernel);

  int64_t newVariable() { return nextVariable++; }

  ValueFacts facts;
  SmallVector<Origin> origins;
  int64_t nextVariable;
};

class LaneAnalysis {
public:
  /// Takes from `parent` the values for which `inherits` holds.
  LaneAnalysis(LaneContext &context, unsigned lanes, LaneAnalysis *parent = nullptr,
               std::function<bool(Value)> inherits = {});
  /// For a region whose indices are `arguments`.
  LaneAnalysis(LaneContext &context, unsigned lanes, LaneAnalysis *parent, Region &region,
               ArrayRef<LaneIndex> arguments);

  void bindConstant(Value value, const PerLane<APInt> &constant);

  const LaneInfo &of(Value value);
  Value unaliased(Value value) {
    while (Value alias = of(value).alias)
      value = alias;
    return value;
  }
  bool isInherited(Value value) const { return parent && inherits(value); }
  /// The value behind an opaque variable of this analysis, or null.
  Value opaqueValue(int64_t id) const { return opaqueValues.lookup(id); }
  /// None if the value's bits are unknown, or too scattered to be read as fields.
  std::optional<FieldLayout> fieldsOf(Value value);
  /// None unless the value is one field and nothing else.
  std::optional<Field> soleFieldOf(Value value);

  LaneContext &context;
  const unsigned lanes;

private:
  using Operands = ArrayRef<const LaneInfo *>;

  const LaneInfo &remember(Value value, LaneInfo info);
  LaneInfo analyze(Value value);
  LaneInfo analyzeOp(Operation *op);
  bool isUniformReduction(ReduceOp reduce);
  std::optional<PerLane<APInt>> fold(Operation *op, Operands operands);
  // LaneIndices.cpp
  static std::optional<LaneIndex> indexOf(Operation *op, Operands operands);
  static void compareIndices(arith::CmpIOp compare, Operands operands, LaneInfo &result);
  // LaneBits.cpp
  std::optional<LaneBits> bitsOf(Operation *op, Operands operands);
  std::optional<LaneBits> loadedBits(LoadOp load, const LaneIndex &offset);

  LaneAnalysis *parent;
  std::function<bool(Value)> inherits;
  std::deque<LaneInfo> storage;
  DenseMap<Value, const LaneInfo *> known;
  DenseMap<int64_t, Value> opaqueValues;
};

} // namespace fly
