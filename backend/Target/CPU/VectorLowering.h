#pragma once

#include "Dialect/Builder.h"

namespace fly {

/// The table lookups that a CPU has.
enum class Permutes : uint8_t { None, Avx2, Avx512 };

/// Brings each lane's bytes into place with one shuffle, then shifts and masks all lanes at once.
/// Null if a field straddles more than eight bytes. `vectorFloats` is 0 on a chip that is not tuned
/// for.
Value unpackByShuffle(Builder &builder, UnpackOp unpack, unsigned vectorFloats);

Value lookUpInVectors(Builder &builder, LookupOp lookup, Permutes permutes);

/// Replaces every extraction from a vector with a load from the stack. A scalar that is broadcast
/// from memory takes no shuffle, and shuffles are what a decode runs out of.
void extractThroughMemory(Value vector);

/// Rounds a multiple of 16 lanes with AVX512-BF16.
Value roundToBFloatNatively(Builder &builder, Value value);

} // namespace fly
