#pragma once

#include "Analysis/IndexEmitter.h"
#include "Analysis/LaneAnalysis.h"
#include "Target/Machine.h"

namespace fly {

/// What a section knows of the others in its launch.
struct Siblings {
  /// The rows of weights that their products have, through all accumulators.
  int64_t rows = 0;
  /// Of each block, if that is settled.
  std::optional<int64_t> threads;
};

/// The kernel that a schedule is building, beside the algorithm that it replaces.
struct ScheduledKernel {
  ScheduledKernel(KernelOp algorithm, const Machine &machine, Siblings siblings = {});

  /// Replaces the algorithm.
  void finish(const IndexExpr &work, int64_t itemSize);

  /// The new kernel's counterpart of an argument of the algorithm.
  Value argument(Value original);
  /// The integer type that holds `type` from here on, or `type` itself for `f32` and `f64`.
  /// A 16-bit float travels as bits, which no back end can widen, quieten or flush.
  Type carrierOf(Type type) const;
  /// The alignment in bytes of an element of a tensor.
  static unsigned alignmentOf(Value buffer, const IndexExpr &offset);
  IndexExpr sizeOf(Value extent);
  Indices extentsOf(Operation *mapOrReduce);

  /// A new counter below `extent` that has this value.
  IndexExpr bindCounter(Value value, const IndexExpr &extent);
  /// `index`, or the last index if it is past that.
  IndexExpr clampBelow(const IndexExpr &index, const IndexExpr &extent);
  /// Adds bytes to `shared`, and gives where they start.
  int64_t reserveShared(int64_t bytes);
  Value toIndex(Value integer) { return b.resize(integer, elementBits(indices.getType())); }
  Value emit(const IndexExpr &expr) { return indices.emit(expr); }
  Value isBelow(Value value, const IndexExpr &limit) {
    return b.compare(Builder::Predicate::ult, value, emit(limit));
  }

  /// Branches and loops, whose bodies keep their index arithmetic to themselves.
  void ifThen(Value condition, function_ref<void()> onTrue, function_ref<void()> onFalse = {});
  SmallVector<Value> loop(Value begin, Value end, int64_t step, ValueRange initial,
                          Builder::LoopBody body);

  /// Makes the whole kernel one GPU thread for each index below the extents.
  void forEachThread(ArrayRef<IndexExpr> extents, function_ref<void(const Indices &)> body);

  KernelOp algorithm;
  /// The algorithm's first section, or null if that is a product.
  MapOp map;
  const Machine &machine;
  const Siblings siblings;
  LaneContext context;
  /// For the values outside the map or product.
  LaneAnalysis sizes;
  Builder b;
  IndexEmitter indices;
  KernelOp kernel;
  /// Of a block. A schedule may choose another number than the machine's.
  int64_t threads;
  /// A pointer to bytes, once some are reserved.
  SharedOp shared;
};

} // namespace fly
