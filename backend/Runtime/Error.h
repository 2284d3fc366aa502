#pragma once

#include <sstream>
#include <stdexcept>

namespace fly::runtime {

template <typename... Parts>
std::string concatenate(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void refuse(const Parts &...parts) {
  throw std::runtime_error(concatenate(parts...));
}

} // namespace fly::runtime
