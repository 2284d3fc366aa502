// PTX instructions take and give lists of registers, where our ops have vectors.
#pragma once

#include "Target/Portable.h"

namespace fly {

/// With a field for each lane.
inline Type structLike(Type vector) {
  return LLVM::LLVMStructType::getLiteral(
      vector.getContext(), SmallVector<Type>(laneCount(vector), getElementTypeOrSelf(vector)));
}

inline Value structToVector(Builder &b, Value fields) {
  int64_t count = std::ssize(cast<LLVM::LLVMStructType>(fields.getType()).getBody());
  return b.fromLanes(llvm::map_to_vector(llvm::seq(count), [&](int64_t field) -> Value {
    return LLVM::ExtractValueOp::create(b, fields, field);
  }));
}

/// "{$first, ...}".
inline std::string operandList(size_t first, size_t count) {
  auto names = llvm::map_range(llvm::seq(first, first + count),
                               [](size_t operand) { return "$" + std::to_string(operand); });
  return "{" + llvm::join(names, ", ") + "}";
}

} // namespace fly
