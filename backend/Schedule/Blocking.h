#pragma once

#include "Target/Machine.h"

namespace fly {

/// How a GPU block takes on its part of a product.
struct Blocking {
  /// The activations that a block multiplies its weights by.
  int64_t columns = 1;
  /// The matrix unit's tiles of rows in one wave.
  int64_t rowTiles = 1;
  /// The waves of a block: side by side along the rows, and along the terms.
  int64_t rowWaves = 1, termWaves = 1;
  /// The terms of each row that a lane takes in one turn.
  int64_t terms = 32;
  /// Whether groups of waves run the matrix instruction together.
  bool grouped = false;

  int64_t rows(const MatrixUnit &unit) const {
    return rowWaves * rowTiles * unit.lines * unit.rowsPerLine;
  }
};

/// The sizes that a blocking is chosen for. Those that are not known are guesses.
struct ProductShape {
  int64_t batches, rows, columns, depth;
  int64_t elementBytes;
  /// The sizes that a tile of terms can have.
  SmallVector<int64_t> tileSizes;
  bool packedAcrossRows;
  /// The stored bits of a weight, and whether two are decoded at once.
  int64_t codeBits = 8;
  bool decodesPairs = false;
};

/// The blockings that fit the machine, with the one that should be fastest first.
std::vector<Blocking> rankBlockings(const Machine &machine, const MatrixUnit &unit,
                                    const ProductShape &shape);

} // namespace fly
