#pragma once

#include "Prelude.h"

namespace fly {

/// Runs `work` for each position below `count`, in parallel, on stacks that are deep enough to
/// recurse through the largest graph. What it throws for the first position is thrown here.
void onCompilerThreads(size_t count, function_ref<void(size_t)> work);

inline void onCompilerThread(function_ref<void()> work) {
  onCompilerThreads(1, [&](size_t) { work(); });
}

} // namespace fly
