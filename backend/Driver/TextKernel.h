#pragma once

#include "Runtime/Compiler.h"

namespace fly {

std::unique_ptr<runtime::TextKernel> parseTextKernel(const std::string &text);

} // namespace fly
