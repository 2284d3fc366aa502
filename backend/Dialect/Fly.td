// The fly dialect. Rationale.md says why it looks like this.

include "Dialect/KernelOps.td"
include "Dialect/TileOps.td"
