#pragma once

#include <string>

namespace fly {

/// The linker's hash of the binary that this code is in.
const std::string &buildId();

} // namespace fly
