// Lowerings that work on any chip, for a target to fall back on or to build from.
#pragma once

#include "Dialect/Builder.h"

namespace fly {

constexpr unsigned kGpuGlobalAddressSpace = 1, kSharedAddressSpace = 3;

/// Adds a global beside the function that `builder` is in, and gives its address. Without a value
/// it is writable and undefined.
Value addGlobal(Builder &builder, Type type, Attribute value, unsigned addressSpace);

/// The `width` bits at `position` in the pieces of `unpack`, as an integer of 32 or 64 bits.
/// They start at bit `at`, and their neighbours in their word are left around them.
Value extractBits(Builder &builder, UnpackOp unpack, int64_t position, unsigned width,
                  unsigned at = 0);

Value unpackLaneByLane(Builder &builder, UnpackOp unpack);

Value lookUpInMemory(Builder &builder, LookupOp lookup, unsigned addressSpace);

Value loadTableRow(Builder &builder, TableRowOp row, unsigned addressSpace);

/// Bits [first, first + width) of each entry of a table of integers. A constant stays one.
Value tablePlane(Builder &builder, Value table, unsigned first, unsigned width);

/// The value of every lane of a constant, if they are all the same.
std::optional<APInt> splatValue(Value value);

/// A word as two 16-bit floats.
inline Value asPair(Builder &b, Value word, Type half) {
  return LLVM::BitcastOp::create(b, Builder::withLanes(half, 2), word);
}

/// The same value, in a register of the class that `constraint` names. It emits nothing, and LLVM
/// cannot see through it; no op has that effect.
inline Value inRegister(Builder &b, Value value, char constraint) {
  return b.assembly("", llvm::formatv("={0},0", constraint).str(), value.getType(), value);
}

Value dotByMultiplyAdds(Builder &builder, DotPairOp dot);

Value dotByMultiplies(Builder &builder, DotOp dot);

/// Words of bytes with signs whose sum is these bytes, for an instruction that takes no others.
SmallVector<Value> asSignedBytes(Builder &builder, Value words, bool isSigned);

Value extendBFloat(Builder &builder, Value value);

/// Rounds to nearest even in integer arithmetic, and keeps subnormals.
Value roundToBFloat(Builder &builder, Value value);

} // namespace fly
