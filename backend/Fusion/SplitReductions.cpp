// One group of threads makes each result of a reduction. With few results and many terms most of
// the chip would idle, so such a reduction becomes two: of chunks, and then of the chunks' results.
#include "Fusion/Outliner.h"
#include "Fusion/Passes.h"
#include "Fusion/Selection.h"

#include "mlir/IR/IRMapping.h"

namespace fly::graph {
namespace {

constexpr int64_t kLong = 1 << 16, kFewResults = 256, kChunk = 8192, kLeastChunk = 256;

using Inside = ImplicitLocOpBuilder;

Value reduceLast(Inside &b, Reduction reduction, Value source, const DType &dtype) {
  return ReduceOp::create(b, typeOf(source).with(shapeOf(source).drop_back()).with(dtype),
                          reduction, source, ArrayRef<int64_t>(typeOf(source).getRank() - 1));
}

/// A term that changes no result.
TypedAttr identityOf(Builder &b, Reduction reduction, const DType &dtype) {
  bool largest = reduction == Reduction::amin_ || reduction == Reduction::argmin_;
  if (reduction == Reduction::sum_)
    return b.getI64IntegerAttr(0);
  if (!dtype.isIntegral())
    return b.getF64FloatAttr(largest ? INFINITY : -INFINITY);
  if (!dtype.isSigned())
    return b.getI64IntegerAttr(largest ? -1 : 0);
  return b.getI64IntegerAttr(largest ? llvm::maxIntN(dtype.bits()) : llvm::minIntN(dtype.bits()));
}

class Splitter {
public:
  Splitter(NodeOp node, ReduceOp op) : node(node), op(op), builder(node) {}

  void split(bool isStatic) {
    Value terms = step([&](Inside &b) {
      for (Operation &earlier : llvm::make_range(node.getBody()->begin(), op->getIterator()))
        b.clone(earlier, values);
      Value source = values.lookupOrDefault(op.getSource());
      const DType &dtype = op.findsPosition() ? dtypeOf(source) : dtypeOf(op);
      source = ConvertOp::create(b, typeOf(source).with(dtype), source);
      return isStatic ? asChunks(b, source) : source;
    });
    Value total = op.findsPosition() ? findPosition(terms) : reduceTwice(terms);
    node.replaceAllUsesWith(step(
        [&](Inside &b) {
          values.map(op.getResult(), ConvertOp::create(b, op.getType(), total).getResult());
          for (Operation *later = op->getNextNode(); !isa<YieldOp>(later);
               later = later->getNextNode())
            b.clone(*later, values);
          return values.lookup(node.getYielded().front());
        },
        node.getInner()));
  }

private:
  Value step(function_ref<Value(Inside &)> spell, bool inner = true) {
    return createNode(builder, node, inner, spell);
  }

  /// The terms of each result as a matrix, in row-major order.
  Value asChunks(Inside &b, Value source) {
    TensorType type = typeOf(source);
    auto dims = llvm::filter_to_vector(llvm::seq(type.getRank()), [&](int64_t dim) {
      return !llvm::is_contained(op.getDims(), dim);
    });
    llvm::append_range(dims, op.getDims());
    Shape sizes(llvm::map_range(dims, [&](int64_t dim) { return type.getSizes()[dim]; }));
    int64_t terms =
        *constantOf(productOf(ArrayRef(sizes).take_back(op.getDims().size()), b.getContext()));
    auto withLast = [&](ArrayRef<int64_t> last) {
      Shape shape(shapeOf(op));
      for (int64_t size : last)
        shape.push_back(b.getAffineConstantExpr(size));
      return type.with(shape);
    };
    Value rows =
        ReshapeOp::create(b, withLast(terms), PermuteOp::create(b, type.with(sizes), source, dims));

    int64_t chunk = kChunk;
    while (chunk >= kLeastChunk && terms % chunk != 0)
      --chunk;
    chunk = chunk < kLeastChunk ? kChunk : chunk;
    int64_t count = llvm::divideCeilSigned(terms, chunk);
    if (count * chunk != terms) {
      auto size = [&](int64_t value) {
        return SizeAttr::get(b.getContext(), b.getAffineConstantExpr(value));
      };
      Value identity = NumberOp::create(b, identityOf(b, op.getReduction(), type.getDType()));
      Value filler = ConvertOp::create(b, withLast(count * chunk), identity);
      rows = SetSliceOp::create(b, filler.getType(), filler, rows, shapeOf(op).size(), size(0),
                                size(1));
    }
    return ReshapeOp::create(b, withLast({count, chunk}), rows);
  }

  Value reduceTwice(Value terms) {
    bool widens = op.getReduction() == Reduction::sum_ && dtypeOf(op).isHalf();
    const DType &dtype = widens ? DType::named("float32") : dtypeOf(op);
    Value partial = step([&](Inside &b) { return reduceLast(b, op.getReduction(), terms, dtype); });
    return step([&](Inside &b) {
      auto dims = llvm::to_vector(llvm::seq(op.getType().getRank(), typeOf(partial).getRank()));
      return ReduceOp::create(b, op.getType().with(dtype), op.getReduction(), partial, dims);
    });
  }

  /// The first chunk that has the extreme value, and then the place within it.
  Value findPosition(Value chunks) {
    Reduction position = op.getReduction();
    Reduction extreme = position == Reduction::argmin_ ? Reduction::amin_ : Reduction::amax_;
    Value extremes =
        step([&](Inside &b) { return reduceLast(b, extreme, chunks, dtypeOf(chunks)); });
    return step([&](Inside &b) {
      Shape column(shapeOf(op));
      column.push_back(b.getAffineConstantExpr(1));
      TensorType type = op.getType().with(column);
      Value best = ReshapeOp::create(b, type, reduceLast(b, position, extremes, dtypeOf(op)));
      Value within = GatherOp::create(b, type, reduceLast(b, position, chunks, dtypeOf(op)), best,
                                      column.size() - 1);
      Value chunk = NumberOp::create(b, b.getI64IntegerAttr(*constantOf(shapeOf(chunks).back())));
      Value before = ElementwiseOp::create(b, type, Function::mul_, ValueRange{best, chunk});
      return ReshapeOp::create(
          b, op.getType(),
          ElementwiseOp::create(b, type, Function::add_, ValueRange{before, within}));
    });
  }

  NodeOp node;
  ReduceOp op;
  OpBuilder builder;
  IRMapping values;
};

} // namespace

LogicalResult splitReductions(FuncOp function) {
  Dataflow dataflow(function);
  std::vector<bool> taken = selectNodes(dataflow, function.getTakesAll());
  for (Node *node : dataflow.all()) {
    if (!taken[node->position] || !llvm::hasSingleElement(node->spelled.getOps<ReduceOp>()) ||
        !layoutOf(node->result()).isRowMajor())
      continue;
    ReduceOp op = *node->spelled.getOps<ReduceOp>().begin();
    ArrayRef<AffineExpr> shape = shapeOf(op.getSource());
    int64_t results = dataflow.exampleOf(productOf(shapeOf(op), op.getContext()));
    if (results == 0 || results >= kFewResults ||
        dataflow.exampleOf(productOf(shape, op.getContext())) / results < kLong)
      continue;
    // With symbolic sizes the rows serve as chunks.
    bool isStatic =
        llvm::all_of(shape, [](AffineExpr size) { return constantOf(size).has_value(); });
    if (isStatic || (!op.findsPosition() && shape.size() > 1 && shapeOf(op).empty()))
      Splitter(node->spelled, op).split(isStatic);
  }
  tidy(function);
  return success();
}

} // namespace fly::graph
