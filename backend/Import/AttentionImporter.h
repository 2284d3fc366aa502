#pragma once

#include "Import/ElementImporter.h"

namespace fly {

/// Builds the `fly.attend` of a kernel whose one result is the op's. `store` takes an index of that
/// result, and its value.
void importAttention(Builder &builder, ElementImporter &elements, const Bindings &bindings,
                     graph::AttentionOp op, int64_t typicalGroups,
                     function_ref<void(ArrayRef<IndexExpr>, Value)> store);

} // namespace fly
