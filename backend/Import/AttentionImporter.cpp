#include "Import/AttentionImporter.h"

#include "Import/Transcendentals.h"

namespace fly {
namespace {

const DType &float32() { return DType::named("float32"); }

Value termOfMask(Builder &b, TypedValue mask) {
  if (!mask.dtype->isBool())
    return convert(b, mask, float32()).value;
  return b.select(mask.value, b.real(b.getF32Type(), 0), b.real(b.getF32Type(), -INFINITY));
}

} // namespace

void importAttention(Builder &b, ElementImporter &elements, const Bindings &bindings,
                     graph::AttentionOp op, int64_t typicalGroups,
                     function_ref<void(ArrayRef<IndexExpr>, Value)> store) {
  const DType &dtype = graph::dtypeOf(op.getQueries());
  Indices ofQueries = bindings.shapeOf(op.getQueries()),
          ofValues = bindings.shapeOf(op.getValues());
  Indices outer(ArrayRef(ofQueries).take_front(2));
  IndexExpr groups = product(outer), m = ofQueries[2], k = ofQueries[3];
  IndexExpr n = ofValues[2], d = ofValues[3], parts = static_cast<int64_t>(op.getParts());
  b.setLoc(op.getLoc());
  SmallVector<Value> sizes = elements.emitAll({groups, m, n, k, d, parts});
  auto attend = AttendOp::create(b, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5],
                                 dtype.storageType(b.getContext()), typicalGroups);

  auto inGroup = [&](const IndexExpr &group, ArrayRef<IndexExpr> inner) {
    Indices at = delinearize(group, outer);
    at.append(inner.begin(), inner.end());
    return at;
  };
  auto fillOperand = [&](Region &region, Value operand, ArrayRef<IndexExpr> extents) {
    elements.fill(region, extents, [&](const Indices &at) {
      TypedValue element = elements.element(operand, inGroup(at[0], {at[1], at[2]}));
      return SmallVector<Value>{convert(b, element, dtype).value};
    });
  };
  fillOperand(attend.getQuery(), op.getQueries(), {groups, m, k});
  fillOperand(attend.getKey(), op.getKeys(), {groups, n, k});
  fillOperand(attend.getValue(), op.getValues(), {groups, n, d});

  auto addReal = [&](Region &region) { return region.addArgument(b.getF32Type(), b.getLoc()); };
  elements.fill(attend.getScore(), {groups, m, n}, [&](const Indices &at) {
    Value scale = b.real(b.getF32Type(), op.getScale().convertToDouble());
    Value score = b.binary<arith::MulFOp>(addReal(attend.getScore()), scale);
    if (Value keeps = op.getKeeps())
      score = b.select(elements.element(keeps, inGroup(at[0], {at[1], at[2]})).value, score,
                       b.real(b.getF32Type(), 0));
    if (!op.getMask())
      return SmallVector<Value>{score};
    TypedValue mask = elements.element(op.getMask(), inGroup(at[0], {at[1], at[2]}));
    return SmallVector<Value>{b.binary<arith::AddFOp>(score, termOfMask(b, mask))};
  });

  elements.fill(attend.getEpilogue(), {groups, m, d, parts}, [&](const Indices &at) {
    auto [sum, total, top] =
        std::array{addReal(attend.getEpilogue()), addReal(attend.getEpilogue()),
                   addReal(attend.getEpilogue())};
    if (parts != 1) {
      for (auto [which, value] : llvm::enumerate(std::array{sum, total, top}))
        store(inGroup(at[0], {at[1], at[2], static_cast<int64_t>(which), at[3]}), value);
      return SmallVector<Value>();
    }
    // The top's own weight is 1, so only a row with nothing to attend to has a smaller total.
    Value one = b.real(b.getF32Type(), 1);
    Value divisor = b.select(b.compare(arith::CmpFPredicate::OLT, total, one), one, total);
    if (Value sinks = op.getSinks()) {
      // Where its weight overflows, the mean is 0.
      Value sink = convert(b, elements.element(sinks, inGroup(at[0], {at[1]})), float32()).value;
      Value above = b.binary<arith::SubFOp>(sink, top);
      divisor = b.binary<arith::AddFOp>(
          total, importTranscendental(b, graph::Function::exp_, Accuracy::Single, above));
    }
    Value mean = b.binary<arith::DivFOp>(sum, divisor);
    store(inGroup(at[0], {at[1], at[2]}), convert(b, {mean, &float32()}, dtype).value);
    return SmallVector<Value>();
  });
}

} // namespace fly
