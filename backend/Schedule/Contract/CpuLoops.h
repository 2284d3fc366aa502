// The loops that a CPU's products share.
#pragma once

#include "Schedule/Contract/Product.h"

namespace fly {

constexpr int64_t kTermsInTile = 256;

/// Finishes the kernel with a loop over a thread's work items, each of `rows` by `columns` outputs.
/// `stage` runs first wherever the columns are new to the thread. `multiply` also takes the number
/// of the item's group of rows.
void finishWithItems(Product &product, int64_t rows, int64_t columns, int64_t itemSize,
                     function_ref<void(const Place &corner)> stage,
                     function_ref<void(const Place &corner, const IndexExpr &group)> multiply);

void forEachBelow(ScheduledKernel &kernel, const IndexExpr &count,
                  function_ref<void(const IndexExpr &)> body);

/// A loop over `count` steps that adds to sums, which start as `zeros`. More than `longest` steps
/// are added in parts.
using AddStep = function_ref<SmallVector<Value>(const IndexExpr &step, SmallVector<Value> sums)>;
SmallVector<Value> sumSteps(ScheduledKernel &kernel, int64_t count, int64_t longest,
                            ValueRange zeros, AddStep addStep);

/// Some lanes in the thread's own memory, at an offset in bytes.
Value readOwn(ScheduledKernel &kernel, Type element, int64_t lanes, const IndexExpr &offset);
void writeOwn(ScheduledKernel &kernel, Value lanes, const IndexExpr &offset);

/// Fused where the chip can. The addend may be null.
Value multiplyAdd(Builder &b, Value left, Value right, Value addend);

} // namespace fly
