#pragma once

#include "Driver/Stages.h"

namespace fly {

/// The MLIR state of one compile. Diagnostics become `Error`s.
class Compilation {
public:
  Compilation();

  /// A verified module that holds one unscheduled kernel.
  OwningOpRef<ModuleOp> parse(StringRef text);
  void verify(ModuleOp module, StringRef after);
  /// Verifies and logs the IR after each stage.
  void run(ModuleOp module, ArrayRef<Stage> stages, const Target &target);

  MLIRContext context;

private:
  std::string diagnostics;
};

KernelOp kernelOf(ModuleOp module);

/// What the module holds, without the module around it.
std::string print(ModuleOp module);

} // namespace fly
