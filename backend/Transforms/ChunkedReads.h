// A load costs an NVIDIA multiprocessor a cycle for each cache line that its lanes touch, however
// few bytes each takes. So where a lane's bytes lie at any even address, as in blocks of 210, it is
// cheaper to load the aligned chunks around them, and to shift those into place.
#pragma once

#include "Dialect/Builder.h"

namespace fly {

/// The chunks that may be needed for `bytes` bytes from an address with this alignment.
int64_t chunksFor(int64_t bytes, int64_t alignment);

/// The words from `start` bytes past the place of `read` on, which is as aligned as that place is.
/// It reads only chunks that hold one of the `bytes` bytes.
Value readByChunks(Builder &b, ReadFieldsOp read, int64_t start, int64_t bytes);

} // namespace fly
