#pragma once

#include "Prelude.h"

namespace fly {

/// Links an object file into the shared object that HIP loads. Not thread-safe: lld has globals.
std::string linkCodeObject(StringRef object);

} // namespace fly
