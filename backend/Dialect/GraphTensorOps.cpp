// The verifiers of the tensor ops.
#include "Dialect/Graph.h"

#include "llvm/ADT/StringExtras.h"

namespace fly::graph {
namespace {

bool differ(AffineExpr left, AffineExpr right) {
  return constantOf(left) && constantOf(right) && left != right;
}

bool differ(ArrayRef<AffineExpr> left, ArrayRef<AffineExpr> right) {
  return left.size() != right.size() || llvm::any_of(llvm::zip(left, right), [](auto pair) {
           return differ(std::get<0>(pair), std::get<1>(pair));
         });
}

LogicalResult verifyBroadcast(Operation *op, Value operand, ArrayRef<AffineExpr> to) {
  if (!isTensor(operand))
    return success();
  ArrayRef<AffineExpr> from = shapeOf(operand);
  bool fits = from.size() <= to.size();
  for (auto [size, wanted] : llvm::zip(llvm::reverse(from), llvm::reverse(to)))
    fits &= isOne(size) || !differ(size, wanted);
  return fits ? success() : op->emitOpError("cannot broadcast ") << operand.getType();
}

/// The result must have these sizes, and the dtype of the first operand.
LogicalResult verifyResult(Operation *op, ArrayRef<AffineExpr> sizes) {
  TensorType result = typeOf(op->getResult(0)), expected = typeOf(op->getOperand(0)).with(sizes);
  if (result.getDType() == expected.getDType() && !differ(result.getSizes(), sizes))
    return success();
  return op->emitOpError("must give ") << expected;
}

LogicalResult verifyDims(Operation *op, ArrayRef<int64_t> dims, bool rising = false) {
  int64_t rank = typeOf(op->getOperand(0)).getRank();
  for (auto [position, dim] : llvm::enumerate(dims)) {
    if (dim < 0 || dim >= rank)
      return op->emitOpError("has no dimension ") << dim;
    if (llvm::is_contained(dims.take_front(position), dim))
      return op->emitOpError("names dimension ") << dim << " twice";
  }
  return !rising || llvm::is_sorted(dims) ? success() : op->emitOpError("needs rising dimensions");
}

/// `part` is `whole` but for its size along `dim`.
LogicalResult verifyPart(Operation *op, TensorType whole, TensorType part, uint64_t dim) {
  if (failed(verifyDims(op, static_cast<int64_t>(dim))))
    return failure();
  Shape sizes(whole.getSizes());
  if (whole.getRank() == part.getRank() && dim < sizes.size())
    sizes[dim] = part.getSizes()[dim];
  if (whole.getDType() == part.getDType() && !differ(sizes, part.getSizes()))
    return success();
  return op->emitOpError() << part << " is no part of " << whole << " along dimension " << dim;
}

template <typename Op>
LogicalResult verifySlice(Op op, TensorType whole, TensorType part) {
  if (failed(verifyPart(op, whole, part, op.getDim())))
    return failure();
  AffineExpr start = op.getStart().getValue(), step = op.getStep().getValue();
  AffineExpr count = part.getSizes()[op.getDim()];
  if (constantOf(step).value_or(1) < 1)
    return op.emitOpError("needs a positive step");
  AffineExpr room = whole.getSizes()[op.getDim()] - (start + (count - 1) * step);
  if (constantOf(count).value_or(0) > 0 &&
      (constantOf(start).value_or(0) < 0 || constantOf(room).value_or(1) < 1))
    return op.emitOpError("reaches outside ") << whole;
  return success();
}

LogicalResult verifyIndices(Operation *op, Value indices) {
  const DType &dtype = dtypeOf(indices);
  return dtype.isIntegral() ? success() : op->emitOpError("needs integer indices");
}

Shape without(ArrayRef<AffineExpr> sizes, ArrayRef<int64_t> dims) {
  Shape kept;
  for (auto [dim, size] : llvm::enumerate(sizes))
    if (!llvm::is_contained(dims, static_cast<int64_t>(dim)))
      kept.push_back(size);
  return kept;
}

/// The sizes of what the op's indices select. Those of the indices are taken from `selected`.
template <typename Op>
FailureOr<Shape> indexedShape(Op op, TensorType selected) {
  if (op.getDims().empty() || op.getDims().size() != op.getIndices().size())
    return op.emitOpError("needs one dimension for each index tensor");
  if (failed(verifyDims(op, op.getDims(), /*rising=*/true)))
    return failure();
  Shape sizes = without(shapeOf(op.getSource()), op.getDims());
  if (op.getPlace() > sizes.size() || selected.getRank() < std::ssize(sizes))
    return op.emitOpError("has no place for its indices' dimensions");
  ArrayRef<AffineExpr> indexed =
      selected.getSizes().slice(op.getPlace(), selected.getRank() - sizes.size());
  for (Value indices : op.getIndices())
    if (failed(verifyIndices(op, indices)) || failed(verifyBroadcast(op, indices, indexed)))
      return failure();
  sizes.insert(sizes.begin() + op.getPlace(), indexed.begin(), indexed.end());
  return sizes;
}

} // namespace

LogicalResult ConstantOp::verify() {
  AffineExpr digits =
      productOf(getType().getSizes(), getContext()) * (2 * int64_t(getType().getDType().bytes));
  if (constantOf(digits) != std::ssize(getBytes()) || !llvm::all_of(getBytes(), llvm::isHexDigit))
    return emitOpError("needs two hexadecimal digits for each byte of ") << getType();
  return success();
}

LogicalResult IotaOp::verify() {
  return getType().getRank() == 1 ? success() : emitOpError("must give a vector");
}

LogicalResult ElementwiseOp::verify() {
  size_t arity = getFunction() < Function::pow_ ? 1 : getFunction() == Function::where_ ? 3 : 2;
  if (getInputs().size() != arity)
    return emitOpError() << stringifyFunction(getFunction()) << " takes " << arity << " operands";
  return success(llvm::all_of(getInputs(), [&](Value input) {
    return succeeded(verifyBroadcast(*this, input, getType().getSizes()));
  }));
}

LogicalResult ConvertOp::verify() {
  return verifyBroadcast(*this, getSource(), getType().getSizes());
}

LogicalResult ReshapeOp::verify() {
  if (differ(productOf(shapeOf(getSource()), getContext()),
             productOf(getType().getSizes(), getContext())))
    return emitOpError("changes the number of elements");
  return verifyResult(*this, getType().getSizes());
}

LogicalResult PermuteOp::verify() {
  ArrayRef<AffineExpr> sizes = shapeOf(getSource());
  if (getDims().size() != sizes.size())
    return emitOpError("must name every dimension");
  if (failed(verifyDims(*this, getDims())))
    return failure();
  return verifyResult(*this,
                      llvm::map_to_vector(getDims(), [&](int64_t dim) { return sizes[dim]; }));
}

LogicalResult SliceOp::verify() { return verifySlice(*this, getSource().getType(), getType()); }

LogicalResult FlipOp::verify() {
  return failed(verifyDims(*this, getDims())) ? failure()
                                              : verifyResult(*this, shapeOf(getSource()));
}

LogicalResult RepeatOp::verify() {
  ArrayRef<AffineExpr> from = shapeOf(getSource()), to = getType().getSizes();
  bool tiles = from.size() <= to.size();
  for (auto [size, whole] : llvm::zip(llvm::reverse(from), llvm::reverse(to)))
    tiles &= constantOf(size).value_or(0) == 0 || constantOf(whole % size).value_or(0) == 0;
  return tiles ? verifyResult(*this, to) : emitOpError("must give whole copies of its source");
}

LogicalResult UnfoldOp::verify() {
  if (failed(verifyDims(*this, static_cast<int64_t>(getDim()))))
    return failure();
  AffineExpr step = getStep().getValue();
  if (getType().getRank() == 0 || constantOf(step).value_or(1) < 1)
    return emitOpError("needs a window and a positive step");
  Shape sizes(shapeOf(getSource()));
  sizes.push_back(getType().getSizes().back());
  sizes[getDim()] = (sizes[getDim()] - sizes.back()).floorDiv(step) + 1;
  return verifyResult(*this, sizes);
}

LogicalResult BitcastOp::verify() {
  auto inBytes = [&](TensorType type) {
    Shape sizes(type.getSizes());
    if (sizes.empty())
      sizes.push_back(getAffineConstantExpr(1, getContext()));
    sizes.back() = sizes.back() * int64_t(type.getDType().bytes);
    return sizes;
  };
  TensorType source = getSource().getType();
  if (source.getRank() != getType().getRank() || differ(inBytes(source), inBytes(getType())))
    return emitOpError("must keep the bytes of each row");
  return success();
}

LogicalResult CatOp::verify() {
  if (getPieces().empty())
    return emitOpError("needs a piece");
  AffineExpr total = getAffineConstantExpr(0, getContext());
  for (Value piece : getPieces()) {
    if (failed(verifyPart(*this, getType(), typeOf(piece), getDim())))
      return failure();
    total = total + shapeOf(piece)[getDim()];
  }
  Shape sizes(getType().getSizes());
  sizes[getDim()] = total;
  return verifyResult(*this, sizes);
}

LogicalResult SetSliceOp::verify() {
  return failed(verifySlice(*this, getBase().getType(), getPiece().getType()))
             ? failure()
             : verifyResult(*this, shapeOf(getBase()));
}

LogicalResult IndexOp::verify() {
  FailureOr<Shape> sizes = indexedShape(*this, getType());
  return failed(sizes) ? failure() : verifyResult(*this, *sizes);
}

LogicalResult PutOp::verify() {
  FailureOr<Shape> sizes = indexedShape(*this, getPiece().getType());
  if (failed(sizes))
    return failure();
  if (dtypeOf(getPiece()) != dtypeOf(getSource()) || differ(*sizes, shapeOf(getPiece())))
    return emitOpError("needs a piece of ") << getSource().getType().with(*sizes);
  return verifyResult(*this, shapeOf(getSource()));
}

LogicalResult GatherOp::verify() {
  if (failed(verifyDims(*this, static_cast<int64_t>(getDim()))) ||
      failed(verifyIndices(*this, getIndices())))
    return failure();
  if (getIndices().getType().getRank() != getSource().getType().getRank())
    return emitOpError("needs indices of its source's rank");
  return verifyResult(*this, shapeOf(getIndices()));
}

LogicalResult ReduceOp::verify() {
  if (failed(verifyDims(*this, getDims(), /*rising=*/true)))
    return failure();
  if (differ(without(shapeOf(getSource()), getDims()), getType().getSizes()))
    return emitOpError("must give the dimensions that it does not reduce");
  if (findsPosition() && getType().getDType() != DType::named("int64"))
    return emitOpError("must give positions as int64");
  return success();
}

LogicalResult ProductOp::verify() {
  ArrayRef<AffineExpr> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() != rhs.size() || lhs.size() < 2 || lhs.size() > 3 ||
      differ(lhs.drop_back(2), rhs.drop_back(2)) || differ(lhs.back(), rhs[rhs.size() - 2]))
    return emitOpError("needs [m, k] and [k, n], or [b, m, k] and [b, k, n]");
  Shape sizes(lhs);
  sizes.back() = rhs.back();
  const DType &dtype = dtypeOf(getLhs()), &result = getType().getDType();
  if (getNarrow() && dtype.isIntegral()) {
    if (!dtype.isByte() || !dtypeOf(getRhs()).isByte() || differ(sizes, getType().getSizes()) ||
        result != DType::named("int32"))
      return emitOpError("of integers needs 8-bit operands, and must give their sums in int32");
  } else if (dtypeOf(getRhs()) != dtype) {
    return emitOpError("needs operands of one dtype");
  } else if (differ(sizes, getType().getSizes()) ||
             (result != dtype && result != DType::named("float32"))) {
    return emitOpError("must give ") << getLhs().getType().with(sizes) << ", or that in float32";
  }
  if (getWeightOrder() && !std::ranges::is_permutation(
                              *getWeightOrder(), llvm::to_vector(llvm::seq(getType().getRank()))))
    return emitOpError("needs a weight_order that names every dimension once");
  return getBias() ? verifyBroadcast(*this, getBias(), sizes) : success();
}

LogicalResult AttentionOp::verify() {
  ArrayRef<AffineExpr> queries = shapeOf(getQueries()), values = shapeOf(getValues());
  if (queries.size() != 4 || values.size() != 4 ||
      differ(queries.take_front(2), values.take_front(2)) ||
      differ(shapeOf(getKeys()), {queries[0], queries[1], values[2], queries[3]}) ||
      !constantOf(queries[2]) || !constantOf(queries[3]) || !constantOf(values[3]))
    return emitOpError(
        "needs [b, h, m, k], [b, h, n, k] and [b, h, n, d], with constant m, k and d");
  const DType &dtype = dtypeOf(getQueries());
  if (!dtype.isFloat() || dtype.bytes > 4 || dtypeOf(getKeys()) != dtype ||
      dtypeOf(getValues()) != dtype)
    return emitOpError("needs operands of one float of 16 or 32 bits");
  Shape sizes(queries);
  sizes.back() = values[2];
  if (getMask() && differ(shapeOf(getMask()), sizes))
    return emitOpError("needs a mask of [b, h, m, n]");
  if (getKeeps() && (differ(shapeOf(getKeeps()), sizes) || !dtypeOf(getKeeps()).isBool()))
    return emitOpError("needs keeps of bool[b, h, m, n]");
  if (getSinks() && differ(shapeOf(getSinks()), queries.drop_back()))
    return emitOpError("needs sinks of [b, h, m]");
  sizes.back() = values[3];
  if (getParts() == 1)
    return verifyResult(*this, sizes);
  for (int64_t size : {kFigures, static_cast<int64_t>(getParts())})
    sizes.push_back(getAffineConstantExpr(size, getContext()));
  if (differ(sizes, getType().getSizes()) || getType().getDType() != DType::named("float32"))
    return emitOpError("must give three float32 figures for each part");
  return success();
}

} // namespace fly::graph
