// What a way of dividing the graph costs. Fusion compares such costs, and knows no other measure.
#pragma once

#include "Fusion/Dataflow.h"

namespace fly::graph {

struct Cost {
  double launches = 0;
  /// Read from memory or written to it.
  double bytes = 0;
  /// One for each element of each node, in each kernel that computes it.
  double operations = 0;

  Cost &operator+=(const Cost &other);
  /// The bytes that memory could deliver in the time that all this takes.
  double total() const;
};

class CostModel {
public:
  /// A GPU kernel has 4 KiB for its arguments, which include its sizes and results.
  static constexpr size_t kMaxArguments = 400;
  static constexpr size_t kMaxResults = 32;
  /// Compile time grows faster than a kernel does.
  static constexpr size_t kMaxOps = 5000;
  /// A node that one element needs at more indices than this is stored, or nested joins would
  /// double the code at every level.
  static constexpr size_t kMaxEvaluations = 64;
  /// A product's accumulators share the registers, so each makes the tiles smaller, and so the
  /// activations are read more often. Past this many that undoes what the launches saved.
  static constexpr size_t kMaxAccumulators = 4;
  /// PyTorch takes no list of results from an op that writes in place.
  static constexpr size_t kMaxResultsBesideTargets = 4;
  /// Each is compiled like a kernel, but not side by side.
  static constexpr size_t kMaxSections = 4;
  /// Up to this many rows of this length, the work between two products takes no longer than a few
  /// launches, however it is done. With more, the framework's tuned kernels are left to do it.
  static constexpr int64_t kFewRows = 256, kShortRow = 1 << 14;

  explicit CostModel(Dataflow &dataflow) : dataflow(dataflow) {}

  /// The elements that have memory of their own, at the traced sizes.
  double elementsOf(Value tensor) const;
  double bytesOf(Value tensor) const { return elementsOf(tensor) * dtypeOf(tensor).bytes; }

  bool hasFewColumns(ProductOp product) const {
    return dataflow.exampleOf(product.getBatch()) <= kFewRows;
  }
  /// Whether it is within the limits above.
  static bool fitsOneLaunch(const Group &kernel);

  Cost of(const Group &kernel) const;
  /// What two kernels both read or compute, and one kernel in their place would do once.
  Cost sharedBy(const Group &kernel, const Group &other) const;

  /// The bits of integers and packed floats that a decode reads for each weight, if they are enough
  /// to be the weights themselves; otherwise 0.
  double packedBitsOf(Value weights, const Group &decode) const;

private:
  Cost ofReading(Value tensor) const;
  Cost ofComputing(const Node &node) const;

  Dataflow &dataflow;
};

/// Whether a tensor has one of the four floats that PyTorch has arithmetic for.
inline bool isPlainFloat(Value tensor) { return dtypeOf(tensor).isFloat(); }

} // namespace fly::graph
