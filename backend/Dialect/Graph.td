// The graph level: tensor ops with logical dtypes, symbolic sizes and the user's source lines.
// GraphRationale.md says why it looks like this.

include "Dialect/GraphStructure.td"
include "Dialect/GraphTensorOps.td"
