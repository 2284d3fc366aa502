// Builds the `fly.contract` of a section that reads products.
//
// The section's dimensions are split into those that pick a column, and the rest. Each element of a
// product that one step of the loop asks for becomes an accumulator. A rotation asks for two rows
// that lie half a head apart, and its partner asks for the same two. So the loop is folded: one
// step stores both partners, and no row is multiplied twice.
#pragma once

#include "Import/ElementImporter.h"

namespace fly {

/// The products that the results are computed from.
SmallVector<graph::ProductOp> productsBehind(ValueRange results);

struct ContractSection {
  ValueRange results;
  /// The activations for each weight that the schedule should suit.
  int64_t typicalBatch;
  /// Builds the stores of the results at an index.
  function_ref<void(ArrayRef<IndexExpr>)> store;
};

enum class RowUse : uint8_t {
  Once,
  Repeated,
  /// An element reads another column than its own. Nothing has been built.
  AcrossColumns,
};

RowUse importContract(Builder &builder, IndexEmitter &indices, ElementImporter &elements,
                      const Bindings &bindings, const ContractSection &section);

} // namespace fly
