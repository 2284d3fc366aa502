// Ops that move elements without computing: each becomes arithmetic on the index.
//
// Where an op chooses between sources, as `cat` does, both are read. The index into the one that is
// not chosen is wrapped into its range, so no load needs a mask, and pieces of one size that come
// from the same bytes read the same address.
#include "Import/ElementImporter.h"

namespace fly {

TypedValue ElementImporter::import(graph::ReshapeOp op, const Request &request) {
  // Runs of dimensions with equal products are independent of one another.
  Indices from = operandShape(request, 0), source;
  ArrayRef<IndexExpr> fromLeft = from, toLeft = request.shape, atLeft = request.at;
  while (!fromLeft.empty()) {
    auto shortestRuns = [&]() -> std::pair<size_t, size_t> {
      for (size_t i = 1; i <= fromLeft.size(); ++i)
        for (size_t j = 0; j <= toLeft.size(); ++j)
          if (product(fromLeft.take_front(i)) == product(toLeft.take_front(j)))
            return {i, j};
      return {fromLeft.size(), toLeft.size()};
    };
    auto [fromCount, toCount] = shortestRuns();
    IndexExpr position = linearize(atLeft.take_front(toCount), toLeft.take_front(toCount));
    source.append(delinearize(position, fromLeft.take_front(fromCount)));
    fromLeft = fromLeft.drop_front(fromCount);
    toLeft = toLeft.drop_front(toCount);
    atLeft = atLeft.drop_front(toCount);
  }
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::PermuteOp op, const Request &request) {
  Indices source(request.at.size());
  for (auto [dim, index] : llvm::zip_equal(op.getDims(), request.at))
    source[dim] = index;
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::SliceOp op, const Request &request) {
  Indices source(request.at);
  IndexExpr &index = source[op.getDim()];
  index = sizeOf(op.getStart()) + index * sizeOf(op.getStep());
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::FlipOp op, const Request &request) {
  Indices source(request.at);
  for (int64_t dim : op.getDims())
    source[dim] = request.shape[dim] - 1 - source[dim];
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::RepeatOp op, const Request &request) {
  Indices shape = operandShape(request, 0), source(request.at.take_back(shape.size()));
  for (auto [index, size] : llvm::zip_equal(source, shape))
    index = index.mod(size);
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::UnfoldOp op, const Request &request) {
  Indices source(request.at.drop_back());
  IndexExpr &index = source[op.getDim()];
  index = index * sizeOf(op.getStep()) + request.at.back();
  return operand(request, 0, source);
}

TypedValue ElementImporter::import(graph::BitcastOp op, const Request &request) {
  const DType &to = graph::dtypeOf(op);
  int64_t fromBytes = graph::dtypeOf(op.getSource()).bytes, toBytes = to.bytes;
  Indices source(request.at);
  auto sourceBits = [&] { return toStoredBits(b, operand(request, 0, source)); };
  if (fromBytes == toBytes)
    return fromStoredBits(b, sourceBits(), to);

  if (fromBytes > toBytes) {
    source.back() = request.at.back().floorDiv(fromBytes / toBytes);
    Value whole = sourceBits();
    Value shift = indices.emit(request.at.back().mod(fromBytes / toBytes) * (toBytes * 8));
    Value part = b.shiftRight(whole, b.createOrFold<arith::IndexCastOp>(whole.getType(), shift));
    return fromStoredBits(b, b.resize(part, toBytes * 8), to);
  }

  Value whole = b.integer(b.getIntegerType(toBytes * 8), 0);
  for (int64_t part = 0; part < toBytes / fromBytes; ++part) {
    source.back() = request.at.back() * (toBytes / fromBytes) + part;
    whole = b.bitOr(whole, b.shiftLeft(b.resize(sourceBits(), toBytes * 8), part * fromBytes * 8));
  }
  return fromStoredBits(b, whole, to);
}

Value ElementImporter::isLess(const IndexExpr &left, const IndexExpr &right) {
  if ((right - left).range().low > 0 || left.isBelow(right))
    return b.integer(b.getI1Type(), 1);
  if ((left - right).range().low >= 0)
    return b.integer(b.getI1Type(), 0);
  Value emittedLeft = indices.emit(left);
  return b.compare(Builder::Predicate::slt, emittedLeft, indices.emit(right));
}

TypedValue ElementImporter::choose(Value condition, function_ref<TypedValue()> onTrue,
                                   function_ref<TypedValue()> onFalse) {
  if (std::optional<SmallVector<APInt>> known = constantBits(condition))
    return known->front().isOne() ? onTrue() : onFalse();
  TypedValue chosen = onTrue(), other = onFalse();
  if (!chosen.value || !other.value)
    return chosen.value ? chosen : other;
  return {b.select(condition, chosen.value, other.value), chosen.dtype};
}

TypedValue ElementImporter::import(graph::CatOp op, const Request &request) {
  size_t dim = op.getDim();
  const IndexExpr &index = request.at[dim];
  struct Piece {
    size_t operand;
    IndexExpr start, size;
  };
  SmallVector<Piece> pieces;
  IndexExpr start;
  for (size_t position = 0; position < op.getPieces().size(); ++position) {
    IndexExpr size = operandShape(request, position)[dim];
    if (size != 0)
      pieces.push_back({position, start, size});
    start = start + size;
  }

  std::function<TypedValue(ArrayRef<Piece>)> among = [&](ArrayRef<Piece> some) {
    if (some.size() > 1) {
      size_t half = some.size() / 2;
      return choose(
          isLess(index, some[half].start), [&] { return among(some.take_front(half)); },
          [&] { return among(some.drop_front(half)); });
    }
    const Piece &piece = some.front();
    Indices source(request.at);
    source[dim] = (index + (IndexExpr(0) - piece.start).mod(piece.size)).mod(piece.size);
    return operand(request, piece.operand, source);
  };
  return among(pieces);
}

TypedValue ElementImporter::import(graph::SetSliceOp op, const Request &request) {
  size_t dim = op.getDim();
  IndexExpr start = sizeOf(op.getStart());
  IndexExpr step = sizeOf(op.getStep()), count = operandShape(request, 1)[dim];
  if (count == 0)
    return operand(request, 0, request.at);

  const IndexExpr &index = request.at[dim];
  IndexExpr row = index.floorDiv(step), firstRow = start.floorDiv(step);
  Value phase = indices.emit(index.mod(step));
  Value inside = b.compare(Builder::Predicate::eq, phase, indices.emit(start.mod(step)));
  inside = b.bitAnd(inside, isLess(firstRow - 1, row));
  inside = b.bitAnd(inside, isLess(row, firstRow + count));

  Indices source(request.at);
  source[dim] = (row + (IndexExpr(0) - firstRow).mod(count)).mod(count);
  return choose(
      inside, [&] { return operand(request, 1, source); },
      [&] { return operand(request, 0, request.at); });
}

IndexExpr ElementImporter::checkedIndex(TypedValue position, const IndexExpr &size,
                                        bool wrapsNegative) {
  std::tuple key(position.value.getAsOpaquePointer(), size.key(), wrapsNegative);
  if (auto found = built.checkedIndices.find(key); found != built.checkedIndices.end())
    return found->second;
  Value limit = indices.emit(size), value = convert(b, position, DType::named("int64")).value;
  if (wrapsNegative) {
    Value wrapped = b.add(value, b.createOrFold<arith::IndexCastOp>(value.getType(), limit));
    value = b.select(b.compare(Builder::Predicate::slt, value, 0), wrapped, value);
  }
  indices.bind(nextId, CheckIndexOp::create(b, value, limit));
  if (size == 0)
    unsupported("it indexes an empty dimension");
  return built.checkedIndices[key] = IndexExpr::counter(nextId++, size);
}

template <typename Op>
Indices ElementImporter::indexedAt(Op op, const Request &request, bool wrapsNegative) {
  ArrayRef<int64_t> indexed = op.getDims();
  Indices shape = operandShape(request, 0);
  size_t place = op.getPlace(), indexRank = request.at.size() + indexed.size() - shape.size();
  Indices source(request.at.take_front(place));
  llvm::append_range(source, request.at.drop_front(place + indexRank));
  for (auto [position, dim] : llvm::enumerate(indexed)) {
    TypedValue value = broadcastOperand(request, op.getIndices().getBeginOperandIndex() + position,
                                        request.at.slice(place, indexRank));
    source.insert(source.begin() + dim, checkedIndex(value, shape[dim], wrapsNegative));
  }
  return source;
}

TypedValue ElementImporter::import(graph::IndexOp op, const Request &request) {
  return operand(request, 0, indexedAt(op, request, op.getWraps()));
}

Indices ElementImporter::targetOf(graph::PutOp op, ArrayRef<IndexExpr> at) {
  return indexedAt(op, {op, at, {}}, /*wrapsNegative=*/true);
}

TypedValue ElementImporter::import(graph::GatherOp op, const Request &request) {
  size_t dim = op.getDim();
  Indices source(request.at);
  source[dim] = checkedIndex(operand(request, 1, request.at), operandShape(request, 0)[dim],
                             /*wrapsNegative=*/false);
  return operand(request, 0, source);
}

} // namespace fly
