// The loops that a CPU's products share.
#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

/// Finishes the kernel with a loop over a thread's work items, each of `rows` by `columns` outputs.
/// `stage` runs first wherever the columns are new to the thread. `multiply` also takes the number
/// of the item's group of rows.
void finishWithItems(Product &product, int64_t rows, int64_t columns, int64_t itemSize,
                     function_ref<void(const Place &corner)> stage,
                     function_ref<void(const Place &corner, const IndexExpr &group)> multiply);

void forEachBelow(ScheduledKernel &kernel, int64_t count,
                  function_ref<void(const IndexExpr &)> body);

/// Fused where the chip can. The addend may be null.
Value multiplyAdd(Builder &b, Value left, Value right, Value addend);

} // namespace fly
