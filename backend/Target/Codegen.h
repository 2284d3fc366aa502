#pragma once

#include "Prelude.h"

#include "llvm/Pass.h"

namespace fly {

/// The triple's back end must have been initialised.
std::unique_ptr<llvm::TargetMachine> createTargetMachine(StringRef triple, StringRef chip,
                                                         StringRef features);

void runPasses(llvm::Module &module, llvm::TargetMachine &targetMachine, StringRef pipeline);

/// Runs the back end, which leaves `module` unfit for another run. `afterSelection` sees the
/// machine instructions first.
std::string emitCode(llvm::Module &module, llvm::TargetMachine &targetMachine,
                     llvm::CodeGenFileType fileType,
                     std::unique_ptr<llvm::Pass> afterSelection = nullptr);

} // namespace fly
