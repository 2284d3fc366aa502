#pragma once

namespace fly {

/// Makes `--graph-import` known to a tool. It puts a `fly.kernel` in place of each `graph.kernel`,
/// for row-major inputs and for the value 16 of every size symbol that is worth building in.
void registerImportPass();

} // namespace fly
