#pragma once

#include "Dialect/Builder.h"
#include "Target/Conversion.h"

namespace fly {

/// The table lookups that a CPU has.
enum class Permutes : uint8_t { None, Neon, Avx2, Avx512 };

Value lookUpInVectors(Builder &builder, LookupOp lookup, Permutes permutes);

/// Replaces every extraction from a vector with a load from the stack. A scalar that is broadcast
/// from memory takes no shuffle, and shuffles are what a decode runs out of.
void extractThroughMemory(Value vector);

/// One `f16`, with F16C. LLVM would load it into a register in use, and so wait for that one.
Value extendHalf(Builder &builder, Value value);

/// Null unless the table has the values of one of `formats`, which then go by way of `f16`.
Value convertThroughHalves(Builder &builder, LookupOp lookup, ArrayRef<CodeFormat> formats);

/// Rounds a multiple of 16 lanes with AVX512-BF16.
Value roundToBFloatNatively(Builder &builder, Value value);

} // namespace fly
