#pragma once

#include "Dialect/Fly.h"
#include "Import/Specialization.h"

namespace fly {

/// Builds a module with a `graph.kernel`'s `fly.kernel`. Its arguments are the inputs, the outputs,
/// the size symbols and strides that are not built in, the run-time integers and the bits of each
/// host scalar.
OwningOpRef<ModuleOp> importKernel(graph::KernelOp kernel, const Specialization &specialization);

/// The same for any sizes, to see what a kernel would come to. Null if its loops would multiply
/// some row of weights more than once, or could not be built.
OwningOpRef<ModuleOp> importIfRowsAreUsedOnce(graph::KernelOp kernel);

} // namespace fly
