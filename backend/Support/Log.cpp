#include "Support/Log.h"

#include <cstdlib>

namespace fly {

bool loggingEnabled() {
  StringRef setting = std::getenv("FLY_TORCH_LOG");
  return !setting.empty() && setting != "0";
}

void log(const Twine &message) {
  if (loggingEnabled())
    llvm::errs() << ("[fly-torch] " + message + "\n").str();
}

} // namespace fly
