#pragma once

#include "Target/Target.h"

namespace fly {

/// Turns the kernel into an `llvm.func` with no `fly` op left in it.
///
/// A GPU kernel takes its arguments one by one, eight bytes each. A CPU kernel takes a pointer to
/// an array of them, the begin and end of its work, a pointer to an `i32` for its fault, and its
/// thread's `fly.shared` memory.
void lowerKernel(KernelOp kernel, const Target &target);

/// What `convertToLLVM` builds, with the translations to LLVM IR.
void registerLLVMDialects(DialectRegistry &registry);

/// Converts the upstream dialects that remain, but for the chip's own.
LogicalResult convertToLLVM(ModuleOp module);

/// The parameters of a CPU kernel.
enum class HostParameter : uint8_t { Arguments, Begin, End, Fault, Shared };
Value hostParameter(Operation *inside, HostParameter which);

} // namespace fly
