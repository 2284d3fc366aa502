#pragma once

#include "Schedule/Reduction.h"

namespace fly {

/// Neighbouring threads of a block that reduce together, in a fixed order. On a CPU it is one.
class ThreadGroup {
public:
  /// `size` divides the block's threads, and divides a wave or is a multiple of one.
  ThreadGroup(ScheduledKernel &kernel, int64_t size);

  /// Has every member know each reduction of the region that `wanted` accepts. The whole block must
  /// come here, and only once.
  void reduce(DecodeEmitter &outer, Region &region, function_ref<bool(ReduceOp)> wanted = nullptr);

  /// Each member's share of `count` jobs, if they are few and come out even. With no loop, all
  /// their reads are in flight at once.
  std::optional<SmallVector<Value>> fewJobs(const IndexExpr &count);

  /// The most shared memory that each thread needs for a reduction.
  static constexpr int64_t kSharedBytes = 16;

  /// Which of the block's groups this is, and the thread's place in it.
  Value position, member;

private:
  Value emitReduction(DecodeEmitter &outer, ReduceOp op);
  Partial acrossGroup(Reduction &reduction, Partial partial);
  Value shuffle(Value value, int64_t mask);

  ScheduledKernel &kernel;
  Builder &b;
  int64_t size;
  Value thread;
};

/// A scalar as one or two `i32`, which shuffles and shared memory take; and back.
Value toWords(Builder &b, Value value);
Value fromWords(Builder &b, Value words, Type type);

} // namespace fly
