// Some chips turn small codes into floats by themselves. A table gets such an instruction if it has
// the very values that the instruction gives, however the decode was written.
#pragma once

#include "Prelude.h"

namespace fly {

/// FNUZ formats differ from their OCP namesakes in bias, in zero and in NaN.
enum class CodeFormat : uint8_t { Byte, E2M1, E2M3, E3M2, E4M3, E5M2, E4M3Fnuz, E5M2Fnuz };

unsigned bitsOf(CodeFormat format);
/// Of a float.
unsigned exponentBitsOf(CodeFormat format);
double valueOf(CodeFormat format, uint32_t code);

/// A table whose entries are the first values of a format, times a power of two.
struct Conversion {
  CodeFormat format;
  double scale;
};

/// The first of `formats` that gives the table. Any NaN stands for any other.
std::optional<Conversion> findConversion(ArrayRef<CodeFormat> formats, ArrayRef<double> table);

/// As `findConversion`, for a table of all the values of a small float.
std::optional<Conversion> findFloatConversion(ArrayRef<CodeFormat> formats, ArrayRef<double> table);

/// The entries of a constant table, read as `f32`, or as `bf16` if they have 16 bits. Else empty.
SmallVector<double> floatEntries(Value table);

} // namespace fly
