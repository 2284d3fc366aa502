#pragma once

#include "Dialect/Fly.h"

namespace fly {

/// Builds arithmetic on scalars and vectors alike. A scalar operand beside a vector is broadcast,
/// and an integer literal takes the type of the operand beside it.
class Builder : public ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  using Predicate = arith::CmpIPredicate;

  /// A builder that inserts before `op`.
  explicit Builder(Operation *op) : ImplicitLocOpBuilder(op->getLoc(), op) {}

  /// `element`, or a vector of it if there are several lanes.
  static Type withLanes(Type element, unsigned lanes);
  /// `element` with as many lanes as `like`.
  static Type shapedLike(Type element, Value like);

  /// A constant from bit patterns: one for all lanes, or one for each.
  Value constant(Type type, ArrayRef<APInt> bits);
  /// An integer constant, wrapped to the type's width.
  Value integer(Type type, int64_t value);
  Value integers(Type element, ArrayRef<int64_t> values);
  Value real(Type type, double value);
  Value zeros(Type type) { return constant(type, APInt(elementBits(type), 0)); }

  template <typename Op>
  Value binary(Value left, Value right) {
    unsigned lanes = std::max(laneCount(left.getType()), laneCount(right.getType()));
    return createOrFold<Op>(broadcast(left, lanes), broadcast(right, lanes));
  }
  template <typename Op>
  Value binary(Value left, int64_t right) {
    return binary<Op>(left, integer(left.getType(), right));
  }

  Value add(Value left, auto right) { return binary<arith::AddIOp>(left, right); }
  /// Of two integers, or of two floats.
  Value plus(Value left, Value right);
  Value sub(Value left, auto right) { return binary<arith::SubIOp>(left, right); }
  Value mul(Value left, auto right) { return binary<arith::MulIOp>(left, right); }
  Value bitAnd(Value left, auto right) { return binary<arith::AndIOp>(left, right); }
  Value bitOr(Value left, auto right) { return binary<arith::OrIOp>(left, right); }
  Value bitXor(Value left, auto right) { return binary<arith::XOrIOp>(left, right); }
  Value shiftLeft(Value left, auto right) { return binary<arith::ShLIOp>(left, right); }
  Value shiftRight(Value left, auto right) { return binary<arith::ShRUIOp>(left, right); }
  /// A logical shift: left if `amount` is positive.
  Value shiftBy(Value value, int64_t amount) {
    return amount >= 0 ? shiftLeft(value, amount) : shiftRight(value, -amount);
  }

  Value compare(Predicate predicate, Value left, Value right);
  Value compare(Predicate predicate, Value left, int64_t right) {
    return compare(predicate, left, integer(left.getType(), right));
  }
  Value compare(arith::CmpFPredicate predicate, Value left, Value right);
  Value isNaN(Value value) { return compare(arith::CmpFPredicate::UNO, value, value); }
  Value select(Value condition, Value onTrue, Value onFalse);

  /// Truncates or extends an integer.
  Value resize(Value value, unsigned bits, bool isSigned = false);
  /// Reinterprets each lane as `element`.
  Value bitcast(Value value, Type element);
  Value asBits(Value value) { return bitcast(value, getIntegerType(elementBits(value.getType()))); }
  /// The upper 16 bits of each `f32`: the `bf16` of the same value, if there is one.
  Value topHalves(Value value) { return resize(shiftRight(asBits(value), 16), 16); }
  /// Reinterprets a whole integer scalar or vector as lanes of another width.
  Value regroup(Value value, unsigned bits);

  Value broadcast(Value value, unsigned lanes);
  /// One lane of a vector; a scalar is the same in every lane.
  Value lane(Value value, unsigned position);
  Value fromLanes(ArrayRef<Value> lanes);
  /// The lanes at `positions`, where -1 is any value.
  Value pick(Value value, ArrayRef<int64_t> positions);
  /// `count` lanes from `first` on. Lanes past the end hold zero.
  Value slice(Value value, unsigned first, unsigned count);
  Value concatenate(ArrayRef<Value> parts);

  Value intrinsic(StringRef name, Type result, ValueRange arguments = {});

  Value assembly(StringRef text, StringRef constraints, Type result, ValueRange arguments,
                 bool hasEffects = false);

  void ifThen(Value condition, function_ref<void()> onTrue, function_ref<void()> onFalse = {});
  /// What `onTrue` builds, or else `otherwise`.
  SmallVector<Value> valuesIf(Value condition, ValueRange otherwise,
                              function_ref<SmallVector<Value>()> onTrue);
  using LoopBody = function_ref<SmallVector<Value>(Value, ValueRange)>;
  /// A counted loop that carries `initial`; `body` builds through this builder.
  SmallVector<Value> loop(Value begin, Value end, Value step, ValueRange initial, LoopBody body);

private:
  Value asVector(Value value);
};

/// The bit pattern of each lane of a constant.
std::optional<SmallVector<APInt>> constantBits(Value value);

} // namespace fly
