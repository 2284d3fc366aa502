#include "Dialect/Builder.h"

namespace fly {

Type Builder::withLanes(Type element, unsigned lanes) {
  return lanes == 1 ? element : VectorType::get({lanes}, element);
}

Type Builder::shapedLike(Type element, Value like) {
  auto vector = dyn_cast<VectorType>(like.getType());
  return vector ? vector.clone(element) : element;
}

Value Builder::constant(Type type, ArrayRef<APInt> bits) {
  Type element = getElementTypeOrSelf(type);
  auto lanes = llvm::map_to_vector(bits, [&](const APInt &pattern) -> Attribute {
    if (auto real = dyn_cast<FloatType>(element))
      return getFloatAttr(real, APFloat(real.getFloatSemantics(), pattern));
    return getIntegerAttr(element, pattern);
  });
  auto vector = dyn_cast<VectorType>(type);
  Attribute value = vector ? DenseElementsAttr::get(vector, lanes) : lanes.front();
  return arith::ConstantOp::create(*this, cast<TypedAttr>(value));
}

Value Builder::integer(Type type, int64_t value) {
  return constant(type, APInt(64, value).trunc(elementBits(type)));
}

Value Builder::integers(Type element, ArrayRef<int64_t> values) {
  return constant(withLanes(element, values.size()), llvm::map_to_vector(values, [&](int64_t v) {
                    return APInt(64, v).trunc(elementBits(element));
                  }));
}

Value Builder::real(Type type, double value) {
  APFloat rounded(value);
  bool inexact = false;
  rounded.convert(cast<FloatType>(getElementTypeOrSelf(type)).getFloatSemantics(),
                  APFloat::rmNearestTiesToEven, &inexact);
  return constant(type, rounded.bitcastToAPInt());
}

Value Builder::plus(Value left, Value right) {
  return isa<FloatType>(getElementTypeOrSelf(left)) ? binary<arith::AddFOp>(left, right)
                                                    : add(left, right);
}

Value Builder::compare(Predicate predicate, Value left, Value right) {
  unsigned lanes = std::max(laneCount(left.getType()), laneCount(right.getType()));
  return createOrFold<arith::CmpIOp>(predicate, broadcast(left, lanes), broadcast(right, lanes));
}

Value Builder::compare(arith::CmpFPredicate predicate, Value left, Value right) {
  unsigned lanes = std::max(laneCount(left.getType()), laneCount(right.getType()));
  return createOrFold<arith::CmpFOp>(predicate, broadcast(left, lanes), broadcast(right, lanes));
}

Value Builder::select(Value condition, Value onTrue, Value onFalse) {
  unsigned lanes = std::max(
      {laneCount(condition.getType()), laneCount(onTrue.getType()), laneCount(onFalse.getType())});
  return createOrFold<arith::SelectOp>(condition, broadcast(onTrue, lanes),
                                       broadcast(onFalse, lanes));
}

Value Builder::resize(Value value, unsigned bits, bool isSigned) {
  unsigned from = elementBits(value.getType());
  Type type = shapedLike(getIntegerType(bits), value);
  if (from == bits)
    return value;
  if (from > bits)
    return createOrFold<arith::TruncIOp>(type, value);
  return isSigned ? createOrFold<arith::ExtSIOp>(type, value)
                  : createOrFold<arith::ExtUIOp>(type, value);
}

Value Builder::bitcast(Value value, Type element) {
  if (getElementTypeOrSelf(value) == element)
    return value;
  return createOrFold<arith::BitcastOp>(shapedLike(element, value), value);
}

Value Builder::regroup(Value value, unsigned bits) {
  if (elementBits(value.getType()) == bits)
    return value;
  Type type = withLanes(getIntegerType(bits), totalBits(value.getType()) / bits);
  return LLVM::BitcastOp::create(*this, type, value);
}

Value Builder::asVector(Value value) {
  if (isa<VectorType>(value.getType()))
    return value;
  return vector::BroadcastOp::create(*this, VectorType::get({1}, value.getType()), value);
}

Value Builder::broadcast(Value value, unsigned lanes) {
  if (laneCount(value.getType()) == lanes)
    return value;
  return createOrFold<vector::BroadcastOp>(withLanes(value.getType(), lanes), value);
}

Value Builder::lane(Value value, unsigned position) {
  if (!isa<VectorType>(value.getType()))
    return value;
  return createOrFold<vector::ExtractOp>(value, position);
}

Value Builder::fromLanes(ArrayRef<Value> lanes) {
  if (lanes.size() == 1)
    return lanes.front();
  return vector::FromElementsOp::create(*this, withLanes(lanes.front().getType(), lanes.size()),
                                        lanes);
}

Value Builder::pick(Value value, ArrayRef<int64_t> positions) {
  if (positions.size() == 1)
    return lane(value, positions.front());
  Value source = asVector(value);
  return createOrFold<vector::ShuffleOp>(source, source, positions);
}

Value Builder::slice(Value value, unsigned first, unsigned count) {
  int64_t available = laneCount(value.getType());
  auto positions = llvm::to_vector(llvm::seq<int64_t>(first, first + count));
  if (first + count <= available)
    return pick(value, positions);
  for (int64_t &position : positions)
    position = std::min(position, available);
  Value source = asVector(value);
  Value zeros = constant(source.getType(), APInt(elementBits(source.getType()), 0));
  return createOrFold<vector::ShuffleOp>(source, zeros, positions);
}

Value Builder::concatenate(ArrayRef<Value> parts) {
  if (parts.size() == 1)
    return parts.front();
  Value front = concatenate(parts.take_front(parts.size() / 2));
  Value back = concatenate(parts.drop_front(parts.size() / 2));
  // A shuffle of unequal lengths would be lowered lane by lane.
  int64_t frontLanes = laneCount(front.getType()), backLanes = laneCount(back.getType());
  int64_t common = std::max(frontLanes, backLanes);
  auto widen = [&](Value part, int64_t lanes) {
    auto positions = llvm::to_vector(llvm::seq(lanes));
    positions.resize(common, -1);
    return asVector(pick(part, positions));
  };
  auto positions = llvm::to_vector(llvm::seq(frontLanes));
  llvm::append_range(positions, llvm::seq(common, common + backLanes));
  Value wideFront = widen(front, frontLanes);
  return vector::ShuffleOp::create(*this, wideFront, widen(back, backLanes), positions);
}

Value Builder::intrinsic(StringRef name, Type result, ValueRange arguments) {
  if (result)
    return LLVM::CallIntrinsicOp::create(*this, result, getStringAttr(name), arguments)
        .getResult(0);
  LLVM::CallIntrinsicOp::create(*this, getStringAttr(name), arguments);
  return {};
}

Value Builder::assembly(StringRef text, StringRef constraints, Type result, ValueRange arguments,
                        bool hasEffects) {
  return LLVM::InlineAsmOp::create(*this, result ? TypeRange(result) : TypeRange(), arguments, text,
                                   constraints, hasEffects, /*is_align_stack=*/false,
                                   LLVM::tailcallkind::TailCallKind::None, LLVM::AsmDialectAttr(),
                                   ArrayAttr())
      .getRes();
}

void Builder::ifThen(Value condition, function_ref<void()> onTrue, function_ref<void()> onFalse) {
  auto branch = scf::IfOp::create(*this, condition, /*withElseRegion=*/bool(onFalse));
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  onTrue();
  if (onFalse) {
    setInsertionPointToStart(branch.elseBlock());
    onFalse();
  }
}

SmallVector<Value> Builder::valuesIf(Value condition, ValueRange otherwise,
                                     function_ref<SmallVector<Value>()> onTrue) {
  if (otherwise.empty())
    return {};
  auto branch = scf::IfOp::create(*this, otherwise.getTypes(), condition, /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  scf::YieldOp::create(*this, onTrue());
  setInsertionPointToStart(branch.elseBlock());
  scf::YieldOp::create(*this, otherwise);
  return branch.getResults();
}

SmallVector<Value> Builder::loop(Value begin, Value end, Value step, ValueRange initial,
                                 LoopBody body) {
  auto op = scf::ForOp::create(*this, begin, end, step, initial,
                               [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  SmallVector<Value> next = body(op.getInductionVar(), op.getRegionIterArgs());
  scf::YieldOp::create(*this, next);
  return op.getResults();
}

std::optional<SmallVector<APInt>> constantBits(Value value) {
  Attribute attribute;
  if (!matchPattern(value, m_Constant(&attribute)))
    return std::nullopt;
  auto bitsOf = [](Attribute scalar) {
    if (auto real = dyn_cast<FloatAttr>(scalar))
      return real.getValue().bitcastToAPInt();
    return cast<IntegerAttr>(scalar).getValue();
  };
  if (auto dense = dyn_cast<DenseElementsAttr>(attribute))
    return llvm::map_to_vector(dense.getValues<Attribute>(), bitsOf);
  if (isa<IntegerAttr, FloatAttr>(attribute))
    return SmallVector<APInt>{bitsOf(attribute)};
  return std::nullopt;
}

} // namespace fly
