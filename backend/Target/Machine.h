#pragma once

#include "Prelude.h"

namespace fly {

/// All that a schedule knows of a chip.
struct Machine {
  /// The threads of a block and of a wave; 0 on a CPU.
  unsigned blockThreads = 0;
  unsigned waveSize = 0;

  /// A tile grows until it writes and reads this many contiguous bytes, or has `maxTile` elements.
  unsigned tileStoreBytes = 0;
  unsigned tileLoadBytes = 0;
  unsigned maxTile = 0;
  /// How far apart, in elements, the parts of a tile may lie. A CPU stores best in one stream.
  int64_t maxTileReach = std::numeric_limits<int64_t>::max();
  /// The length of the vectors that a tile is computed in.
  unsigned minLanes = 1;
  unsigned maxLanes = 0;

  unsigned widestAccess = 0;
  /// An access must be aligned to its size or to this, whichever is less.
  unsigned accessAlignment = 1;

  /// The table entries that one permute instruction picks from; 0 if there is none.
  unsigned permuteEntries = 0;
  /// The longest table that is looked up in registers.
  unsigned registerTableEntries = 0;
  /// The room for one table for each value of a byte.
  unsigned tableSetBytes = 0;

  bool isGpu() const { return blockThreads != 0; }
};

} // namespace fly
