// Bit fields of stored bytes, as the lanes of x86 vectors.
#pragma once

#include "Dialect/Builder.h"

namespace fly {

/// Brings each lane's bytes into place with one shuffle, then shifts and masks all lanes at once.
/// Null if a field straddles more than eight bytes. `vectorFloats` is 0 on a chip that is not tuned
/// for.
Value unpackByShuffle(Builder &builder, UnpackOp unpack, unsigned vectorFloats);

/// Each lane's field in its low bits, under whatever followed it.
Value shuffleFields(Builder &b, UnpackOp unpack, ArrayRef<int64_t> positions);

/// As `shuffleFields`, in lanes of `bits`, if each `count` lanes are at one place in neighbouring
/// bytes. The fields of one byte then share its load and its widening. Null otherwise.
Value widenFields(Builder &b, UnpackOp unpack, ArrayRef<int64_t> positions, unsigned bits,
                  unsigned count, int64_t firstBit = 0);

/// As `widenFields` for 16 lanes of 32 bits, of a code of `width` bits that lies in several planes.
/// One instruction joins two widened planes, where bytes would each take a shift and a mask first.
Value joinPlanes(Builder &b, Value codes, unsigned width, int64_t firstBit);

/// Codes of up to 8 bits at the top of lanes of 16, with anything below them.
Value atTopOfHalves(Builder &builder, Value codes, unsigned width);

} // namespace fly
