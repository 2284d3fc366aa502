// Attention in steps. Each way ends in the same mean, weighted by the exponentials of some tops.
#include "Driver/Cutter.h"

namespace fly::graph {
namespace {

/// Builds ops on `float32` tensors of [batch, head, query, column, term].
class Speller {
public:
  explicit Speller(AttentionOp op) : op(op), b(op.getLoc(), op) {}

  Value shaped(Value source, ArrayRef<AffineExpr> shape) {
    return ReshapeOp::create(b, typeOf(source).with(shape), source);
  }

  Value withOneAt(Value source, size_t dim) {
    Shape shape(shapeOf(source));
    shape.insert(shape.begin() + dim, size(1));
    return shaped(source, shape);
  }

  Value widened(Value source) {
    return ConvertOp::create(b, typeOf(source).with(DType::named("float32")), source);
  }

  Value apply(Function function, ValueRange operands) {
    Shape shape(shapeOf(operands.front()));
    for (Value operand : llvm::make_filter_range(operands, isTensor))
      for (auto [own, other] : llvm::zip_equal(shape, shapeOf(operand)))
        own = isOne(own) ? other : own;
    return ElementwiseOp::create(b, reals(shape), function, operands);
  }

  Value reduceLast(Reduction reduction, Value terms) {
    return ReduceOp::create(b, reals(shapeOf(terms).drop_back()), reduction, terms,
                            ArrayRef<int64_t>(typeOf(terms).getRank() - 1));
  }

  Value number(double value) { return NumberOp::create(b, b.getF64FloatAttr(value)); }
  AffineExpr size(int64_t value) { return b.getAffineConstantExpr(value); }
  TensorType reals(ArrayRef<AffineExpr> shape) {
    return op.getType().with(shape).with(DType::named("float32"));
  }

  /// Never minus infinity, so that a masked row has weights of zero.
  Value topOf(Value tops) {
    return apply(Function::clamp_min_, {reduceLast(Reduction::amax_, tops),
                                        number(std::numeric_limits<float>::lowest())});
  }

  /// With no `totals`, each is 1.
  void replaceByMean(Value sums, Value totals, Value tops, Value top) {
    Value weights = apply(Function::exp_, apply(Function::sub_, {tops, withOneAt(top, 4)}));
    Value sum = reduceLast(Reduction::sum_, apply(Function::mul_, {weights, sums}));
    Value total =
        reduceLast(Reduction::sum_, totals ? apply(Function::mul_, {weights, totals}) : weights);
    if (Value sinks = op.getSinks())
      total = apply(Function::add_,
                    {total, apply(Function::exp_,
                                  apply(Function::sub_, {withOneAt(widened(sinks), 3), top}))});
    else
      total = apply(Function::clamp_min_, {total, number(1)});
    Value mean = apply(Function::div_, {sum, total});
    op.replaceAllUsesWith(ConvertOp::create(b, op.getType(), mean).getResult());
    op.erase();
  }

  AttentionOp op;
  ImplicitLocOpBuilder b;
};

AttentionOp attentionIn(KernelOp kernel) { return *kernel.getOps<AttentionOp>().begin(); }

Cut cutAfter(KernelOp kernel, ValueRange stored) {
  Cutter cutter(kernel);
  for (Value tensor : stored)
    cutter.store(tensor, llvm::to_vector(llvm::seq(typeOf(tensor).getRank())));
  return cutter.finish();
}

Cut cutKeys(KernelOp kernel, int64_t parts) {
  OwningOpRef<KernelOp> copy = kernel.clone();
  Speller s(attentionIn(*copy));
  auto partial = cast<AttentionOp>(s.b.clone(*s.op));
  partial.setParts(parts);
  partial.getSinksMutable().clear();
  auto shapeWith = [&](int64_t count) {
    Shape shape(shapeOf(s.op));
    shape.append({s.size(count), s.size(parts)});
    return shape;
  };
  partial.getResult().setType(s.reals(shapeWith(AttentionOp::kFigures)));
  Shape terms(shapeOf(s.op));
  terms.push_back(s.size(parts));
  auto figure = [&](int64_t which) {
    auto at = [&](int64_t value) { return SizeAttr::get(s.b.getContext(), s.size(value)); };
    return s.shaped(SliceOp::create(s.b, s.reals(shapeWith(1)), partial, 4, at(which), at(1)),
                    terms);
  };
  Value sums = figure(0), totals = figure(1), tops = figure(2);
  s.replaceByMean(sums, totals, tops, s.topOf(tops));
  return cutAfter(*copy, partial.getResult());
}

Cut cutScores(KernelOp kernel) {
  OwningOpRef<KernelOp> copy = kernel.clone();
  Speller s(attentionIn(*copy));
  Value queries = s.withOneAt(s.widened(s.op.getQueries()), 3);
  Value terms = s.apply(Function::mul_, {queries, s.withOneAt(s.widened(s.op.getKeys()), 2)});
  Value products = s.reduceLast(Reduction::sum_, terms);
  Value scores = s.apply(Function::mul_, {products, s.number(s.op.getScale().convertToDouble())});
  if (Value keeps = s.op.getKeeps())
    scores = s.apply(Function::where_, {keeps, scores, s.number(0)});
  if (Value mask = s.op.getMask()) {
    Value added = dtypeOf(mask).isBool()
                      ? s.apply(Function::where_, {mask, s.number(0), s.number(-INFINITY)})
                      : s.widened(mask);
    scores = s.apply(Function::add_, {scores, added});
  }
  Shape transposed(shapeOf(s.op.getValues()));
  std::swap(transposed[2], transposed[3]);
  Value values = PermuteOp::create(s.b, s.reals(transposed), s.widened(s.op.getValues()),
                                   ArrayRef<int64_t>{0, 1, 3, 2});
  Value tops = s.withOneAt(scores, 3), top = s.topOf(tops);
  s.replaceByMean(s.withOneAt(values, 2), nullptr, tops, top);
  return cutAfter(*copy, {scores, top});
}

} // namespace
} // namespace fly::graph

namespace fly {

Cut Cut::keysInParts(graph::KernelOp kernel, int64_t parts) {
  return graph::cutKeys(kernel, parts);
}

Cut Cut::aroundScores(graph::KernelOp kernel) { return graph::cutScores(kernel); }

} // namespace fly
