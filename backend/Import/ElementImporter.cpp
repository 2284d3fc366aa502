#include "Import/ElementImporter.h"

#include "llvm/ADT/StringExtras.h"

namespace fly {
namespace {

using graph::dtypeOf, graph::Reduction;

ReduceKind reduceKind(Reduction reduction, const DType &dtype) {
  // The sum of bools, as a bool, is whether any is set.
  if (reduction == Reduction::sum_ && !dtype.isBool())
    return ReduceKind::Sum;
  bool smallest = reduction == Reduction::amin_ || reduction == Reduction::argmin_;
  if (dtype.isFloat())
    return smallest ? ReduceKind::MinFloat : ReduceKind::MaxFloat;
  if (dtype.isSigned())
    return smallest ? ReduceKind::MinSigned : ReduceKind::MaxSigned;
  return smallest ? ReduceKind::MinUnsigned : ReduceKind::MaxUnsigned;
}

} // namespace

Indices Bindings::shapeOf(Value tensor) const {
  return llvm::map_to_vector<4>(graph::shapeOf(tensor), [&](AffineExpr size) {
    for (const auto &[formula, value] : knownSizes)
      if (formula == formulaOfAffine(size))
        return IndexExpr(value);
    return indexOf(size, symbols);
  });
}

ElementImporter::ElementImporter(Builder &builder, IndexEmitter &indices, EagerSetting setting,
                                 const Bindings &bindings)
    : b(builder), indices(indices), setting(setting), bindings(bindings),
      nextId(bindings.firstFreeId) {}

TypedValue ElementImporter::element(Value tensor, ArrayRef<IndexExpr> at) {
  std::pair key(tensor.getAsOpaquePointer(), std::vector<IndexExpr::Key>());
  for (const IndexExpr &index : at)
    key.second.push_back(index.key());
  if (auto found = built.elements.find(key); found != built.elements.end())
    return found->second;
  // A load has the line of the op that reads it.
  Location outer = b.getLoc();
  b.setLoc(tensor.getDefiningOp() ? tensor.getLoc() : outer);
  TypedValue result = dispatch(tensor, at);
  b.setLoc(outer);
  return built.elements[key] = result;
}

TypedValue ElementImporter::dispatch(Value tensor, ArrayRef<IndexExpr> at) {
  Request request = {tensor.getDefiningOp(), at, bindings.shapeOf(tensor)};
  // Code that never runs may still ask for an element of an empty tensor.
  if (llvm::is_contained(request.shape, 0) || isa_and_present<graph::EmptyOp>(request.op))
    return {{}, &dtypeOf(tensor)};
  if (!request.op)
    return argument(tensor, at);
  return llvm::TypeSwitch<Operation *, TypedValue>(request.op)
      .Case<graph::ConstantOp, graph::IotaOp, graph::ReduceOp, graph::ProductOp, graph::ReshapeOp,
            graph::PermuteOp, graph::SliceOp, graph::FlipOp, graph::RepeatOp, graph::UnfoldOp,
            graph::BitcastOp, graph::CatOp, graph::SetSliceOp, graph::IndexOp, graph::GatherOp>(
          [&](auto op) { return import(op, request); })
      .Default([&](Operation *) { return pointwise(request); });
}

std::pair<IndexExpr, int64_t> ElementImporter::newCounter(const IndexExpr &extent) {
  int64_t id = nextId++;
  return {IndexExpr::counter(id, extent), id};
}

Indices ElementImporter::addCounters(Block &body, ArrayRef<IndexExpr> extents) {
  Indices counters;
  for (const IndexExpr &extent : extents) {
    auto [counter, id] = newCounter(extent);
    indices.bind(id, body.addArgument(b.getIndexType(), b.getUnknownLoc()));
    counters.push_back(counter);
  }
  return counters;
}

SmallVector<Value> ElementImporter::emitAll(ArrayRef<IndexExpr> expressions) {
  return llvm::map_to_vector(expressions,
                             [&](const IndexExpr &each) { return indices.emit(each); });
}

Indices ElementImporter::operandShape(const Request &request, size_t position) const {
  return bindings.shapeOf(request.op->getOperand(position));
}

TypedValue ElementImporter::operand(const Request &request, size_t position,
                                    ArrayRef<IndexExpr> at) {
  return element(request.op->getOperand(position), at);
}

TypedValue ElementImporter::broadcastOperand(const Request &request, size_t position,
                                             ArrayRef<IndexExpr> at) {
  Indices shape = operandShape(request, position), source(at.take_back(shape.size()));
  for (auto [index, size] : llvm::zip_equal(source, shape))
    if (size == 1)
      index = 0;
  return operand(request, position, source);
}

TypedValue ElementImporter::number(Value value) {
  const DType &dtype = dtypeOf(value);
  auto op = value.getDefiningOp<graph::NumberOp>();
  if (!op)
    return {bindings.arguments.at(value), &dtype};
  auto real = dyn_cast<FloatAttr>(op.getValue());
  APInt bits =
      real ? real.getValue().bitcastToAPInt() : cast<IntegerAttr>(op.getValue()).getValue();
  return {b.constant(valueType(dtype, b.getContext()), bits), &dtype};
}

TypedValue ElementImporter::argument(Value tensor, ArrayRef<IndexExpr> at) {
  const DType &dtype = dtypeOf(tensor);
  Value bound = bindings.arguments.at(tensor);
  if (!bindings.strides.contains(tensor))
    return fromStoredBits(b, b.resize(bound, dtype.bytes * 8), dtype);
  IndexExpr offset;
  for (auto [index, stride] : llvm::zip_equal(at, bindings.strides.at(tensor)))
    offset = offset + index * stride;
  return {LoadOp::create(b, bound, indices.emit(offset)), &dtype};
}

TypedValue ElementImporter::import(graph::ConstantOp op, const Request &request) {
  const DType &dtype = dtypeOf(op);
  std::string bytes = llvm::fromHex(op.getBytes());
  SmallVector<APInt> entries;
  for (size_t start = 0; start < bytes.size(); start += dtype.bytes) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[start], dtype.bytes);
    entries.emplace_back(dtype.bits(), dtype.isBool() ? bits != 0 : bits);
  }
  Type type = valueType(dtype, b.getContext());
  IndexExpr position = linearize(request.at, request.shape);
  if (position.asConstant() || llvm::all_equal(entries))
    return {b.constant(type, entries[position.asConstant().value_or(0)]), &dtype};
  Value table = b.constant(Builder::withLanes(type, entries.size()), entries);
  return {LookupOp::create(b, type, table, indices.emit(position)), &dtype};
}

TypedValue ElementImporter::import(graph::IotaOp op, const Request &request) {
  Value position = b.createOrFold<arith::IndexCastOp>(b.getI64Type(), indices.emit(request.at[0]));
  return convert(b, {position, &DType::named("int64")}, dtypeOf(op));
}

TypedValue ElementImporter::pointwise(const Request &request) {
  SmallVector<PointwiseOperand, 3> operands;
  for (auto [position, each] : llvm::enumerate(request.op->getOperands())) {
    PointwiseOperand::Rank rank = PointwiseOperand::rankOf(each);
    if (!graph::isTensor(each)) {
      operands.push_back({number(each), rank, /*onHost=*/true, /*singleElement=*/true});
      continue;
    }
    operands.push_back({broadcastOperand(request, position, request.at), rank,
                        isa<BlockArgument>(each) && !bindings.strides.contains(each),
                        product(operandShape(request, position)) == 1});
  }
  setting.followsProduct = accumulatorAt != nullptr;
  return importPointwise(b, setting, request.op, operands);
}

TypedValue ElementImporter::import(graph::ReduceOp op, const Request &request) {
  const DType &dtype = op.findsPosition() ? dtypeOf(op.getSource()) : dtypeOf(op);
  if (dtype.kind > DType::Kind::Float)
    unsupported("{0} has no arithmetic", dtype.name);
  // A CPU thread adds up a long run by itself, which float32 would not survive.
  bool needsDouble = dtype.bytes == 8 || (op.getReduction() == Reduction::sum_ && !setting.onGpu);
  const DType &accumulator =
      dtype.isIntegral() ? dtype : DType::named(needsDouble ? "float64" : "float32");

  Indices shape = operandShape(request, 0), extents;
  for (int64_t dim : op.getDims())
    extents.push_back(shape[dim]);
  const DType &result = op.findsPosition() ? dtypeOf(op) : accumulator;
  auto reduce =
      ReduceOp::create(b, valueType(result, b.getContext()), reduceKind(op.getReduction(), dtype),
                       op.findsPosition(), emitAll(extents));
  fill(reduce.getRegion(), extents, [&](const Indices &counters) {
    Indices at(request.at);
    for (auto [dim, counter] : llvm::zip_equal(op.getDims(), counters))
      at.insert(at.begin() + dim, counter);
    return SmallVector<Value>{
        convert(b, convert(b, operand(request, 0, at), dtype), accumulator).value};
  });
  return convert(b, {reduce, &result}, dtypeOf(op));
}

TypedValue ElementImporter::import(graph::ProductOp op, const Request &request) {
  const DType &sums = DType::named(dtypeOf(op).isIntegral() ? "int32" : "float32");
  Value sum = accumulatorAt(op, request.at);
  if (op.getBias())
    sum = b.plus(sum, convert(b, broadcastOperand(request, 2, request.at), sums).value);
  return convert(b, {sum, &sums}, dtypeOf(op));
}

void ElementImporter::inside(Region &target, function_ref<void(Block &)> build) {
  Block &body = target.emplaceBlock();
  OpBuilder::InsertionGuard guard(b);
  IndexEmitter::Scope scope(indices);
  Built outer = std::exchange(built, {});
  b.setInsertionPointToStart(&body);
  build(body);
  built = std::move(outer);
}

void ElementImporter::fill(Region &target, ArrayRef<IndexExpr> extents,
                           function_ref<SmallVector<Value>(Indices)> yielded) {
  inside(target, [&](Block &body) { YieldOp::create(b, yielded(addCounters(body, extents))); });
}

} // namespace fly
