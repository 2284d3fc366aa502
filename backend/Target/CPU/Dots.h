// A CPU's integer dot products. Each instruction is one row of a table.
#pragma once

#include "Dialect/Builder.h"
#include "Target/Machine.h"

namespace fly {

/// Whether the chip has a feature, by LLVM's name for it on the chip's architecture.
using HasFeature = function_ref<bool(StringRef)>;

class Dots {
public:
  Dots(const llvm::Triple &triple, HasFeature has);

  void describe(Machine &machine) const;
  /// Null if the chip has no instruction for such operands.
  Value lower(Builder &builder, DotOp dot) const;

  struct Row;

private:
  const Row *find(DotOp dot, unsigned sumBits, bool &swaps) const;

  SmallVector<const Row *> rows;
};

} // namespace fly
