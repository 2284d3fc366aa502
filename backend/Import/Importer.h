#pragma once

#include "Dialect/Fly.h"
#include "Import/Specialization.h"

namespace fly {

/// Builds a module with the region's `fly.kernel`. Its arguments are the inputs, the outputs,
/// `Specialization::sizeArguments`, the run-time integers and the bits of each host scalar.
OwningOpRef<ModuleOp> importRegion(MLIRContext *context, const RegionGraph &region,
                                   const Specialization &specialization);

} // namespace fly
