// A pipeline of passes for each level. `fly-torch-opt` runs them whole, or pass by pass.
#pragma once

#include "Prelude.h"

#include "mlir/Pass/PassManager.h"

namespace fly {

/// Simplifies an unscheduled kernel, for any chip. What it leaves is a kernel's `.mlir`.
void buildKernelPipeline(OpPassManager &passes);
/// Schedules a kernel for the chip, and improves its reads and lookups.
void buildTilePipeline(OpPassManager &passes, StringRef chip);
/// Takes a scheduled kernel to the LLVM dialect and the chip's own.
void buildTargetPipeline(OpPassManager &passes, StringRef chip);

/// What a kernel is written in before it is lowered. A pass brings the others that it needs.
void registerDialects(DialectRegistry &registry);

/// Makes the passes and pipelines known by name, for a tool. Those that are given no `chip` option
/// read `defaultChip` when they are created.
void registerPasses(const std::string &defaultChip);

} // namespace fly
