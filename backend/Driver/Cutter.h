#pragma once

#include "Driver/Cut.h"

namespace fly {

/// Builds a `Cut`, from the tensors that are stored on the way to a kernel's results.
class Cutter {
public:
  explicit Cutter(graph::KernelOp kernel);

  void multiplyApart(graph::ProductOp product);
  void store(Value tensor, ArrayRef<int64_t> order);
  /// What has not been stored goes into one last kernel.
  Cut finish();

private:
  struct Result {
    Value value;
    const DType *dtype;
    SmallVector<int64_t> order;
  };
  using Section = SmallVector<Result, 1>;

  size_t bufferOf(const Result &operand);
  /// A kernel that computes the results from what has been stored.
  void addPart(ArrayRef<Section> sections);

  graph::KernelOp kernel;
  Cut cut;
  size_t bufferCount = 0;
  /// The buffers of the inputs and of what later steps read, and of the products' other operands.
  DenseMap<Value, size_t> stored;
  DenseMap<std::pair<Value, const DType *>, size_t> computed;
};

} // namespace fly
