#pragma once

#include "Dialect/Graph.h"
#include "Import/Refusal.h"

#include <set>

namespace fly {

/// Tells, before any kernel is formed, whether the importer could take a node.
class OpChecker {
public:
  explicit OpChecker(const DType &defaultFloat) : defaultFloat(defaultFloat) {}

  /// Takes a function's nodes in order. Throws a `Refusal`.
  void check(graph::NodeOp node);

private:
  void tryImport(Operation *op);

  const DType &defaultFloat;
  /// The nodes whose every finite value is a whole number.
  DenseSet<Value> wholeNodes;
  /// Elementwise functions and their dtypes.
  std::set<SmallVector<intptr_t>> imported;
};

} // namespace fly
