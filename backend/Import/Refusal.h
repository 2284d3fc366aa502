#pragma once

#include "Support/Error.h"

namespace fly {

/// An op that cannot be compiled.
class Refusal : public Error {
public:
  Refusal(const std::string &message, bool eagerRefuses)
      : Error(message), eagerRefuses(eagerRefuses) {}

  /// True if the program is wrong; false if another compiler may take the op.
  bool eagerRefuses;
};

template <typename... Args>
[[noreturn]] void unsupported(const char *format, Args &&...args) {
  throw Refusal(llvm::formatv(format, std::forward<Args>(args)...).str(), false);
}

} // namespace fly
