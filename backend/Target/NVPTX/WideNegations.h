#pragma once

#include "Prelude.h"

#include "llvm/Pass.h"

namespace fly {

/// A pass for just after instruction selection, which does 16-bit negations and magnitudes in 32
/// bits. NVIDIA's assembler takes those of -32768 to be 32768 when it widens them. LLVM selects
/// them for many patterns, so no earlier pass can rule them out.
std::unique_ptr<llvm::Pass> createWideNegationsPass(const llvm::TargetMachine &targetMachine);

} // namespace fly
