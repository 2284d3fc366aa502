#include "Runtime/Device.h"

#include "Support/Error.h"
#include "Target/GpuTarget.h"

namespace fly {

std::pair<unsigned, unsigned> gridFor(int64_t blocks) {
  constexpr int64_t kMaxRows = 65535;
  int64_t rows = llvm::divideCeilSigned(blocks, kGridWidth);
  if (rows > kMaxRows)
    fail("a launch of {0} blocks is too large", blocks);
  return {std::min(blocks, kGridWidth), rows};
}

} // namespace fly
