#pragma once

#include "Prelude.h"

#include <stdexcept>

namespace fly {

class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// Throws an `Error`. The message takes `llvm::formatv` placeholders.
template <typename... Args>
[[noreturn]] void fail(const char *format, Args &&...args) {
  throw Error(llvm::formatv(format, std::forward<Args>(args)...).str());
}

template <typename T>
T orFail(llvm::Expected<T> value, StringRef doing) {
  if (!value)
    fail("{0}: {1}", doing, llvm::toString(value.takeError()));
  return std::move(*value);
}

} // namespace fly
