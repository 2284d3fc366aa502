#pragma once

#include "Analysis/LaneAnalysis.h"
#include "Target/Machine.h"

namespace fly {

constexpr uint64_t kMaxEntries = 256;

/// A value is to be computed once for each possible code, and then looked up.
struct TablePlan {
  /// The one value through which everything that differs between lanes reaches it.
  Value code;
  /// The entry for a code is at `code - first`.
  APInt first;
  /// The code of each entry. Those that cannot occur repeat one that can.
  PerLane<APInt> entries;
  unsigned length;
  /// If set, this byte is all else that the table depends on, as with an E8M0 scale. The tables
  /// for all its values are then worked out while compiling.
  Value rowCode;
};

/// The table for each value of `plan.rowCode`, end to end.
SmallVector<APInt> tabulateRows(LaneAnalysis &analysis, const TablePlan &plan, Value value);

/// A value that is a function of one small code, and of nothing else.
struct CodeTable {
  Value code;
  APInt first;
  /// By `code - first`; none where that code cannot occur. Integers are read as signed.
  SmallVector<std::optional<double>> values;
};

/// What `value` is for each byte, if it is a function of `byte` alone.
std::optional<SmallVector<double>> valuesByByte(LaneAnalysis &analysis, Value value, Value byte);

APFloat roundedTo(FloatType type, double number);
int64_t bitsOf(double number, FloatType type);
/// Times this, 16 bits fill both halves of a word.
constexpr int64_t kBothHalves = 0x10001;
/// NaN is a value of every type.
bool isValueOf(FloatType type, double number);

/// Finds the values that depend on a small code alone, apart from what all lanes share, and are
/// cheaper to look up than to compute.
class Tabulator {
public:
  Tabulator(LaneAnalysis &analysis, const Machine &machine)
      : analysis(analysis), machine(machine) {}

  std::optional<TablePlan> plan(Value value);
  /// The small code that all of the value's variation passes through, or null.
  Value codeOf(Value value) { return nodeOf(value).narrowest; }
  std::optional<CodeTable> constantTable(Value value);
  /// If the table is the same for every thread, and a wave has a lane for each entry.
  std::optional<TablePlan> planAcrossWave(Value value);
  /// Whether the float `value` is always a value of `type`, or NaN.
  bool isExact(Value value, FloatType type);
  /// Every value that a float can take, if it is a function of one small code or one shared byte.
  std::optional<SmallVector<double>> possibleValues(Value value);
  /// A plan with no row code, for a code of at most `kMaxEntries` values.
  std::optional<TablePlan> entriesOf(Value code);

private:
  struct Node {
    /// The nearest value that every varying input passes through, or null.
    Value dominator;
    unsigned depth = 0;
    /// The dominator, or one of its own, with the fewest values.
    Value narrowest;
  };
  /// The ops between a code and a value.
  struct Cone {
    unsigned cost = 0;
    /// The values that enter it and that all lanes share, but for constants.
    SmallVector<Value> shared;
    /// The floats inside it.
    SmallVector<Value> floats;
  };

  /// Whether the chip has an instruction that gives the value from its code.
  bool isConverted(Value value);
  Node nodeOf(Value value);
  Value commonDominator(Value a, Value b);
  llvm::ConstantRange rangeOf(Value code);
  bool isSmallCode(Value value);
  std::optional<Cone> coneBetween(Value code, Value value);
  Value soleByteBehind(ArrayRef<Value> shared);
  unsigned costOf(Operation *op) const;

  LaneAnalysis &analysis;
  const Machine &machine;
  DenseMap<Value, Node> nodes;
};

} // namespace fly
