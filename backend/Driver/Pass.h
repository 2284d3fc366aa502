#pragma once

#include "Prelude.h"

#include "mlir/Pass/Pass.h"

namespace fly {

/// The base of our passes. MLIR is built without exceptions, so none may leave a pass: what `run`
/// throws becomes a diagnostic.
class GuardedPass : public OperationPass<ModuleOp> {
protected:
  using OperationPass::OperationPass;

  virtual LogicalResult run(ModuleOp module) = 0;

  void runOnOperation() final {
    try {
      if (failed(run(getOperation())))
        signalPassFailure();
    } catch (const std::exception &error) {
      getOperation().emitError(error.what());
      signalPassFailure();
    }
  }
};

} // namespace fly
