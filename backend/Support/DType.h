#pragma once

#include "Prelude.h"

namespace fly {

/// A tensor's logical element type: what a storage type spells and an SSA type forgets.
struct DType {
  enum class Kind : uint8_t {
    Bool,
    Unsigned,
    Signed,
    Float,
    /// An 8-bit float. It has conversions but no arithmetic, and travels as its bit pattern.
    Float8,
    /// Several values in a byte. It can only be moved and bit-cast.
    Packed,
  };

  /// PyTorch's name, without "torch.".
  StringLiteral name;
  Kind kind;
  unsigned bytes;
  /// The storage type in IR text.
  StringLiteral spelling;
  /// The encoding of a float; null otherwise.
  const llvm::fltSemantics &(*semantics)() = nullptr;

  static ArrayRef<DType> all();
  /// Throws if there is no such dtype.
  static const DType &named(StringRef name);
  static const DType &integer(bool isSigned, unsigned bytes);
  /// Null if `storage` is no storage type.
  static const DType *ofStorage(Type storage);

  Type storageType(MLIRContext *context) const;

  unsigned bits() const { return kind == Kind::Bool ? 1 : bytes * 8; }
  bool isBool() const { return kind == Kind::Bool; }
  bool isSigned() const { return kind == Kind::Signed; }
  /// Bool counts: it is the unsigned {0, 1}.
  bool isIntegral() const { return kind <= Kind::Signed; }
  bool isByte() const { return isIntegral() && bits() == 8; }
  bool isFloat() const { return kind == Kind::Float; }
  bool isHalf() const { return isFloat() && bytes == 2; }

  bool operator==(const DType &other) const { return this == &other; }
};

} // namespace fly
