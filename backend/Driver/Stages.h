#pragma once

#include "Target/Target.h"

namespace fly {

/// One step from imported IR to the LLVM dialect. `fly-torch-opt` has each as a pass.
struct Stage {
  StringLiteral name;
  StringLiteral summary;
  LogicalResult (*run)(ModuleOp module, const Target &target);
};

/// The stages that ask nothing of the target. What they leave is a kernel's `.mlir`.
ArrayRef<Stage> algorithmStages();
ArrayRef<Stage> targetStages();

void registerDialects(DialectRegistry &registry);

} // namespace fly
