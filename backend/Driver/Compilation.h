#pragma once

#include "Dialect/Fly.h"
#include "Driver/Stages.h"

namespace fly {

/// The MLIR state of one compile. Diagnostics become `Error`s.
class Compilation {
public:
  Compilation();

  /// A verified module that holds one unscheduled kernel.
  OwningOpRef<ModuleOp> parse(StringRef text);
  void verify(ModuleOp module, StringRef after);
  /// Runs the passes that `build` adds. It verifies and logs the IR after each.
  void run(ModuleOp module, function_ref<void(OpPassManager &)> build);

  MLIRContext context;

private:
  std::string diagnostics;
};

KernelOp kernelOf(ModuleOp module);

/// What the module holds, without the module around it.
std::string print(ModuleOp module);

} // namespace fly
