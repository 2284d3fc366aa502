#pragma once

#include "Dialect/Builder.h"
#include "Import/Refusal.h"

namespace fly {

/// A signless SSA value and its logical dtype, which lives only while importing and only to pick
/// opcodes. The value is null for an element of `torch.empty` that nothing has set.
struct TypedValue {
  Value value;
  const DType *dtype = nullptr;
};

inline Type valueType(const DType &dtype, MLIRContext *context) {
  return toSSAValueType(dtype.storageType(context));
}

/// `tensor.to(dtype)`. For `revisedFloat8`, see `encodeFloat8`.
TypedValue convert(Builder &builder, TypedValue source, const DType &dtype,
                   bool revisedFloat8 = false);

/// The value's stored bytes as one integer, and the way back.
Value toStoredBits(Builder &builder, TypedValue source);
TypedValue fromStoredBits(Builder &builder, Value bits, const DType &dtype);

} // namespace fly
