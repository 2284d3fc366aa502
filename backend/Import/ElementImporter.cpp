#include "Import/ElementImporter.h"

namespace fly {
namespace {

using OperandKind = RegionOperand::Kind;

ReduceKind reduceKind(StringRef op, const DType &dtype) {
  // The sum of bools, as a bool, is whether any is set.
  if (op == "sum" && !dtype.isBool())
    return ReduceKind::Sum;
  bool smallest = op.ends_with("min");
  if (dtype.isFloat())
    return smallest ? ReduceKind::MinFloat : ReduceKind::MaxFloat;
  if (dtype.isSigned())
    return smallest ? ReduceKind::MinSigned : ReduceKind::MaxSigned;
  return smallest ? ReduceKind::MinUnsigned : ReduceKind::MaxUnsigned;
}

} // namespace

IndexExpr RegionBindings::size(const SizeFormula &formula) const {
  using Kind = SizeFormula::Kind;
  if (formula.operands.empty())
    return formula.isConstant() ? formula.value : symbols[formula.value];
  IndexExpr left = size(formula.operands[0]), right = size(formula.operands[1]);
  if (left.asConstant() && right.asConstant())
    return SizeFormula{
        formula.kind,
        0,
        {SizeFormula::constant(left.getConstant()), SizeFormula::constant(right.getConstant())}}
        .evaluate({});
  if (formula.kind == Kind::Add || formula.kind == Kind::Multiply)
    return formula.kind == Kind::Add ? left + right : left * right;
  if (right.range().high <= 0)
    unsupported("a symbolic size is divided by a negative number");
  return formula.kind == Kind::Modulo ? left.mod(right) : left.floorDiv(right);
}

Indices RegionBindings::shape(const RegionNode &node) const {
  return llvm::map_to_vector<4>(node.shape, [&](const SizeFormula &each) { return size(each); });
}

ElementImporter::ElementImporter(Builder &builder, IndexEmitter &indices, const RegionGraph &region,
                                 const RegionBindings &bindings)
    : b(builder), indices(indices), region(region), bindings(bindings),
      nextId(bindings.firstFreeId) {}

ElementImporter::Handler ElementImporter::handlerFor(StringRef op) {
  return llvm::StringSwitch<Handler>(op)
      .Case("input", &ElementImporter::input)
      .Case("host_scalar", &ElementImporter::hostScalar)
      .Case("constant", &ElementImporter::constant)
      .Case("empty", &ElementImporter::empty)
      .Case("iota", &ElementImporter::iota)
      .Case("reshape", &ElementImporter::reshape)
      .Case("permute", &ElementImporter::permute)
      .Case("slice", &ElementImporter::slice)
      .Case("flip", &ElementImporter::flip)
      .Case("repeat", &ElementImporter::repeat)
      .Case("unfold", &ElementImporter::unfold)
      .Case("bitcast", &ElementImporter::bitcast)
      .Case("cat", &ElementImporter::cat)
      .Case("set_slice", &ElementImporter::setSlice)
      .Case("index", &ElementImporter::index)
      .Case("gather", &ElementImporter::gather)
      .Cases({"sum", "amin", "amax", "argmin", "argmax"}, &ElementImporter::reduce)
      .Case("product", &ElementImporter::matrixProduct)
      .Default(&ElementImporter::pointwise);
}

TypedValue ElementImporter::element(int64_t id, ArrayRef<IndexExpr> at) {
  const RegionNode &node = region.nodes[id];
  std::pair key(id, std::vector<IndexExpr::Key>());
  for (const IndexExpr &index : at)
    key.second.push_back(index.key());
  if (auto found = built.elements.find(key); found != built.elements.end())
    return found->second;
  try {
    Request request = {node, id, at, bindings.shape(node)};
    // Code that never runs may still ask for an element of an empty tensor.
    Handler handler =
        llvm::is_contained(request.shape, 0) ? &ElementImporter::empty : handlerFor(node.op);
    TypedValue result = (this->*handler)(request);
    return built.elements[key] = result;
  } catch (NodeError &error) {
    if (error.node < 0)
      error.node = id;
    throw;
  }
}

Indices ElementImporter::addCounters(Block &body, ArrayRef<IndexExpr> extents) {
  Indices counters;
  for (const IndexExpr &extent : extents) {
    indices.bind(nextId, body.addArgument(b.getIndexType(), b.getLoc()));
    counters.push_back(IndexExpr::counter(nextId++, extent));
  }
  return counters;
}

SmallVector<Value> ElementImporter::emitAll(ArrayRef<IndexExpr> expressions) {
  return llvm::map_to_vector(expressions,
                             [&](const IndexExpr &each) { return indices.emit(each); });
}

Indices ElementImporter::operandShape(const Request &request, size_t position) const {
  return bindings.shape(region.nodes[request.node.operands[position].value]);
}

TypedValue ElementImporter::operand(const Request &request, size_t position,
                                    ArrayRef<IndexExpr> at) {
  return element(request.node.operands[position].value, at);
}

TypedValue ElementImporter::broadcastOperand(const Request &request, size_t position,
                                             ArrayRef<IndexExpr> at) {
  Indices shape = operandShape(request, position), source(at.take_back(shape.size()));
  for (auto [index, size] : llvm::zip_equal(source, shape))
    if (size == 1)
      index = 0;
  return operand(request, position, source);
}

TypedValue ElementImporter::number(const RegionOperand &operand) {
  switch (operand.kind) {
  case OperandKind::Real:
    return {b.constant(b.getF64Type(), APInt(64, operand.value)), &DType::named("float64")};
  case OperandKind::Boolean:
    return {b.integer(b.getI1Type(), operand.value), &DType::named("bool")};
  case OperandKind::Runtime:
    return {bindings.integers[operand.value], &DType::named("int64")};
  case OperandKind::Unsigned:
    return {b.integer(b.getI64Type(), operand.value), &DType::named("uint64")};
  default:
    return {b.integer(b.getI64Type(), operand.value), &DType::named("int64")};
  }
}

TypedValue ElementImporter::input(const Request &request) {
  IndexExpr offset;
  for (auto [index, stride] : llvm::zip_equal(request.at, bindings.strides.at(request.id)))
    offset = offset + index * stride;
  return {LoadOp::create(b, bindings.inputs.at(request.id), indices.emit(offset)),
          request.node.dtype};
}

TypedValue ElementImporter::hostScalar(const Request &request) {
  const DType &dtype = *request.node.dtype;
  return fromStoredBits(b, b.resize(bindings.inputs.at(request.id), dtype.bytes * 8), dtype);
}

TypedValue ElementImporter::constant(const Request &request) {
  const DType &dtype = *request.node.dtype;
  StringRef data = request.node.data;
  SmallVector<APInt> entries;
  for (; !data.empty(); data = data.substr(dtype.bytes)) {
    uint64_t bits = 0;
    std::memcpy(&bits, data.data(), std::min<size_t>(dtype.bytes, data.size()));
    entries.emplace_back(dtype.bits(), dtype.isBool() ? bits != 0 : bits);
  }
  Type type = valueType(dtype, b.getContext());
  IndexExpr position = linearize(request.at, request.shape);
  if (position.asConstant() || llvm::all_equal(entries))
    return {b.constant(type, entries[position.asConstant().value_or(0)]), &dtype};
  Value table = b.constant(Builder::withLanes(type, entries.size()), entries);
  return {LookupOp::create(b, type, table, indices.emit(position)), &dtype};
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): handlers share one type.
TypedValue ElementImporter::empty(const Request &request) { return {{}, request.node.dtype}; }

TypedValue ElementImporter::iota(const Request &request) {
  Value position = b.createOrFold<arith::IndexCastOp>(b.getI64Type(), indices.emit(request.at[0]));
  return convert(b, {position, &DType::named("int64")}, *request.node.dtype);
}

/// Whether every finite value of the operand is a whole number.
bool ElementImporter::isWhole(const RegionOperand &operand) {
  if (operand.kind != OperandKind::Node)
    return operand.kind != OperandKind::Real ||
           APFloat(llvm::bit_cast<double>(operand.value)).isInteger();
  if (auto found = wholeNodes.find(operand.value); found != wholeNodes.end())
    return found->second;
  const RegionNode &node = region.nodes[operand.value];
  auto isOneOf = [&](std::initializer_list<StringRef> ops) {
    return llvm::is_contained(ops, node.op);
  };
  bool whole =
      node.dtype->isIntegral() || isOneOf({"floor", "ceil", "round", "trunc", "empty"}) ||
      (isOneOf({"convert", "add",     "sub",       "mul",       "neg",     "abs",     "where",
                "minimum", "maximum", "clamp_min", "clamp_max", "reshape", "permute", "slice",
                "flip",    "repeat",  "cat",       "set_slice", "index",   "gather"}) &&
       node.dtype->isFloat() &&
       llvm::all_of(node.operands, [&](const auto &each) { return isWhole(each); }));
  return wholeNodes[operand.value] = whole;
}

TypedValue ElementImporter::pointwise(const Request &request) {
  using Rank = PointwiseOperand::Rank;
  const RegionNode &node = request.node;
  if (node.op == "exp2" && !isWhole(node.operands[0]))
    unsupported("a power of two is exact only where the exponent is known to be a whole number");
  SmallVector<PointwiseOperand, 3> operands;
  for (auto [position, each] : llvm::enumerate(node.operands)) {
    if (each.kind != OperandKind::Node) {
      operands.push_back({number(each), Rank::Number, /*onHost=*/true, /*singleElement=*/true});
      continue;
    }
    Indices shape = operandShape(request, position);
    operands.push_back({broadcastOperand(request, position, request.at),
                        shape.empty() ? Rank::ZeroDim : Rank::Tensor,
                        region.nodes[each.value].op == "host_scalar", product(shape) == 1});
  }
  return importPointwise(b, region, node, operands);
}

/// The options are the reduced dimensions, in order; the result has the others.
TypedValue ElementImporter::reduce(const Request &request) {
  const RegionNode &node = request.node;
  const DType &source = *region.nodes[node.operands[0].value].dtype;
  bool findsPosition = StringRef(node.op).starts_with("arg"), sums = node.op == "sum";
  const DType &dtype = findsPosition ? source : *node.dtype;
  if (dtype.kind > DType::Kind::Float)
    unsupported("{0} has no arithmetic", dtype.name);
  // A CPU thread adds up a long run by itself, which float32 would not survive.
  bool needsDouble = dtype.bytes == 8 || (sums && !region.onGpu);
  const DType &accumulator =
      dtype.isIntegral() ? dtype : DType::named(needsDouble ? "float64" : "float32");

  Indices shape = operandShape(request, 0), extents;
  for (int64_t dim : node.options)
    extents.push_back(shape[dim]);
  const DType &result = findsPosition ? *node.dtype : accumulator;
  auto op = ReduceOp::create(b, valueType(result, b.getContext()), reduceKind(node.op, dtype),
                             findsPosition, emitAll(extents));
  fill(op.getRegion(), extents, [&](const Indices &counters) {
    Indices at(request.at);
    for (auto [dim, counter] : llvm::zip_equal(node.options, counters))
      at.insert(at.begin() + dim, counter);
    return SmallVector<Value>{
        convert(b, convert(b, operand(request, 0, at), dtype), accumulator).value};
  });
  return convert(b, {op, &result}, *node.dtype);
}

TypedValue ElementImporter::matrixProduct(const Request &request) {
  const DType &float32 = DType::named("float32");
  Value sum = accumulators.at(request.id);
  if (request.node.operands.size() > 2)
    sum = b.binary<arith::AddFOp>(
        sum, convert(b, broadcastOperand(request, 2, request.at), float32).value);
  return convert(b, {sum, &float32}, *request.node.dtype);
}

void ElementImporter::contract(ArrayRef<int64_t> products, function_ref<void(Indices)> epilogue) {
  const RegionNode &first = region.nodes[products.front()];
  ProductOptions options(first);
  Indices shape = bindings.shape(first);
  size_t rank = shape.size(), m = rank - 1 - options.weight, n = rank - 2 + options.weight;
  IndexExpr batches = rank == 3 ? shape[0] : 1;
  IndexExpr depth = bindings.shape(region.nodes[first.operands[0].value]).back();
  SmallVector<Value> extents = emitAll({batches, shape[m], shape[n], depth});
  Type type = first.dtype->storageType(b.getContext());
  auto op = ContractOp::create(b, extents[0], extents[1], extents[2], extents[3], type, type,
                               bindings.batch, IntegerAttr());
  if (options.tunedBatch == bindings.batch && options.variant != 0)
    op.setVariant(options.variant);

  // An index of the result, or of an operand, that has the counters after the batch at these
  // places.
  auto place = [&](const Indices &counters, size_t second, size_t third) {
    Indices at(rank, counters[0]);
    at[second] = counters[1];
    at[third] = counters[2];
    return at;
  };
  auto factor = [&](int64_t node, size_t side, const Indices &at) {
    return convert(b, element(region.nodes[node].operands[side].value, at), *first.dtype).value;
  };
  fill(op.getLhs(), {batches, shape[m], depth}, [&](const Indices &counters) {
    return SmallVector<Value>{factor(products.front(), 1 - options.weight, place(counters, m, n))};
  });
  fill(op.getRhs(), {batches, shape[n], depth}, [&](const Indices &counters) {
    SmallVector<Value> weights;
    for (int64_t node : products)
      weights.push_back(factor(node, options.weight, place(counters, n, m)));
    return weights;
  });
  fill(op.getEpilogue(), {batches, shape[m], shape[n]}, [&](const Indices &counters) {
    for (int64_t node : products)
      accumulators[node] = op.getEpilogue().addArgument(b.getF32Type(), b.getLoc());
    epilogue(place(counters, m, n));
    return SmallVector<Value>();
  });
}

void ElementImporter::fill(Region &target, ArrayRef<IndexExpr> extents,
                           function_ref<SmallVector<Value>(Indices)> yielded) {
  Block &body = target.emplaceBlock();
  OpBuilder::InsertionGuard guard(b);
  IndexEmitter::Scope scope(indices);
  Built outer = std::exchange(built, {});
  b.setInsertionPointToStart(&body);
  YieldOp::create(b, yielded(addCounters(body, extents)));
  built = std::move(outer);
}

} // namespace fly
