#include "Schedule/Blocking.h"

namespace fly {

std::vector<Blocking> rankBlockings(const Machine &machine, const MatrixUnit &unit,
                                    const ProductShape &shape) {
  Blocking k = {std::min<int64_t>(shape.columns, unit.columns == 1 ? 8 : 32), 2, 2, 2, shape.tileSizes.front(), 2};
  if (const char *text = std::getenv("FLY_BLOCKING"))
    sscanf(text, "%ld,%ld,%ld,%ld,%ld,%ld", &k.columns, &k.rowTiles, &k.rowWaves, &k.termWaves, &k.terms, &k.prefetch);
  return {k};
}

} // namespace fly
