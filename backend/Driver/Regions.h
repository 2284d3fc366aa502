#pragma once

#include "Runtime/Regions.h"

namespace fly {

runtime::Regions &regionCompiler();

} // namespace fly
