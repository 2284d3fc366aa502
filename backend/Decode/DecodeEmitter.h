#pragma once

#include "Decode/Tabulation.h"
#include "Schedule/ScheduledKernel.h"

namespace fly {

/// Marks a `fly.check_index` whose fault an earlier launch has reported.
constexpr StringLiteral kReportedAttribute = "fly.reported";

/// Emits the scalar body of a kernel-level op for several indices at once, one in each lane.
/// Schedules differ in which indices they put side by side; they all get their values from here.
///
/// A value that all lanes share is computed once, as a scalar. Bits that only move are read as
/// fields. A function of a small code becomes a table. The rest is the same op on vectors.
class DecodeEmitter {
public:
  /// For a region, with a value for each of its indices.
  DecodeEmitter(ScheduledKernel &kernel, unsigned lanes, Region &region,
                ArrayRef<LaneIndex> arguments, DecodeEmitter *parent = nullptr);

  /// The value in its carrier type: a scalar if the lanes share it, and otherwise a vector.
  Value emit(Value value);
  Value emit(const IndexExpr &expr);
  /// Makes `emit(value)` give `emitted`, which a schedule has computed its own way.
  void define(Value value, Value emitted) {
    values[value] = emitted;
    region = nullptr;
  }

  /// Whether all values follow from its region's indices. Only then has it an emitter `forLane`.
  bool standsAlone() const { return region != nullptr; }
  DecodeEmitter forLane(unsigned lane);

  /// Takes the floats that this run's lanes share from a lane of `acrossRuns`, which works them
  /// out for all runs of a tile at once: the scales of eight groups are then one vector.
  void shareFloatsWith(DecodeEmitter &acrossRuns, unsigned lane) { shared = {&acrossRuns, lane}; }

  /// Makes what is emitted from now on plain arithmetic on what has been defined.
  void stopTabulating() { tabulator.reset(); }
  Tabulator &tables() { return *tabulator; }
  /// For a value that has a `Tabulator::planAcrossWave`, where no thread of the wave is idle.
  Value emitAcrossWave(Value value);
  /// The byte that names the code's entry.
  Value emitPosition(const TablePlan &plan);
  /// `width` bits of memory at each position past an origin, in lanes of `container`.
  Value emitBits(int origin, ArrayRef<int64_t> positions, unsigned width, Type container);

  /// The bytes that a store writes, one element in each lane.
  Value storedBits(StoreOp store);
  void emitStore(StoreOp store);

  ScheduledKernel &kernel;
  LaneAnalysis analysis;

private:
  /// For the entries of a table.
  DecodeEmitter(DecodeEmitter &parent, const TablePlan &plan);

  Value compute(Value value);
  Value emitIndex(const LaneIndex &index, Type type);
  Value emitFields(const FieldLayout &layout, Type type);
  Value emitTable(const TablePlan &plan, Value value);
  Value emitTableRow(const TablePlan &plan, Value value);
  /// A scalar for each lane, or one that they share.
  SmallVector<Value> emitOffsets(LoadOp load);
  Value emitGather(LoadOp load);
  /// `offsets` is the base of the store's index if it has one, or else the offset in each lane.
  void emitWrites(StoreOp store, Value bits, Value offsets);
  Value isInRange(CheckIndexOp check);
  Value holdsInEveryLane(Value condition);
  Value emitCheck(Value condition, Fault fault, Value value, int64_t fallback);
  Value emitArithmetic(Operation *op);
  bool needsNoRounding(Operation *op);
  Value resolve(int64_t variable);

  Builder &b;
  DecodeEmitter *parent;
  Region *region = nullptr;
  SmallVector<LaneIndex, 3> indices;
  std::optional<Tabulator> tabulator;
  std::pair<DecodeEmitter *, unsigned> shared = {};
  DenseMap<Value, Value> values;
};

} // namespace fly
