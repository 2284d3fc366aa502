// PyTorch eager's rules for one element. No other part of the compiler knows them.
#pragma once

#include "Import/TypedValue.h"

namespace fly {

/// What eager's results depend on, besides an op's operands.
struct EagerSetting {
  /// On a GPU it rounds some scalars differently.
  bool onGpu = false;
  const DType *defaultFloat = nullptr;
  /// Then a result need only keep the product's bound.
  bool followsProduct = false;
};

struct PointwiseOperand {
  /// Within one kind of dtype, an earlier rank decides the result's.
  enum class Rank : uint8_t { Tensor, ZeroDim, Number };
  /// Of a value of the graph.
  static Rank rankOf(Value value);

  TypedValue element;
  Rank rank = Rank::Tensor;
  /// A Python number, or a 0-dim CPU tensor beside GPU tensors.
  bool onHost = false;
  bool singleElement = false;
};

/// Applies a `graph.elementwise` or a `graph.convert` to one element of each operand.
TypedValue importPointwise(Builder &builder, const EagerSetting &setting, Operation *graphOp,
                           ArrayRef<PointwiseOperand> operands);

/// An op on operands of one integer or bool dtype. Comparisons give `i1`. Null if there is none.
Value importIntegerOp(Builder &builder, StringRef op, const DType &dtype, ArrayRef<Value> operands);

/// Likewise on `f32` or `f64`.
Value importFloatOp(Builder &builder, StringRef op, bool onGpu, ArrayRef<Value> operands);

/// `value` times two to the power of `exponent`, an `i32`, rounded once.
Value scaleByPowerOfTwo(Builder &builder, Value value, Value exponent);

} // namespace fly
