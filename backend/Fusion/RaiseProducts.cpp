// `(x[:, None, :] * w).sum(-1)` is a matrix product, and Inductor spells some products that way.
// This is the one place that looks for the pattern: every later step sees the op.
#include "Fusion/Outliner.h"
#include "Fusion/Partition.h"
#include "Fusion/Passes.h"
#include "Fusion/Products.h"

namespace fly::graph {
namespace {

/// A sum of fewer terms, such as one over a few codebooks, is better off as a step of a decode.
constexpr int64_t kLeastDepth = 32, kLeastDepthOfBatch = 64;

using Inside = ImplicitLocOpBuilder;

/// The op of a node that has only one.
template <typename Op = Operation *>
Op onlyOpOf(Value value) {
  auto node = value.getDefiningOp<NodeOp>();
  Operation *op = node && llvm::hasNItems(*node.getBody(), 2) ? &node.getBody()->front() : nullptr;
  if constexpr (std::is_pointer_v<Op>)
    return op;
  else
    return dyn_cast_if_present<Op>(op);
}

/// A factor of the multiplication, without the broadcasts and exact casts that lead up to it.
class Factor {
public:
  explicit Factor(Value value) : source(value) {
    SmallVector<Operation *> passed;
    while (Operation *op = onlyOpOf(value)) {
      if (!isa<ReshapeOp, PermuteOp, ConvertOp>(op) || !isTensor(op->getOperand(0)) ||
          layoutOf(op->getOperand(0)).getDevice() != layoutOf(source).getDevice())
        break;
      const DType &from = dtypeOf(op->getOperand(0)), &to = dtypeOf(value);
      if (from != to && !(from.isHalf() && to == DType::named("float32")))
        break;
      value = op->getOperand(0);
      if (!passed.empty() || !isa<ConvertOp>(op))
        passed.push_back(op);
      if (passed.empty() || from != to) {
        source = value;
        views = passed;
      }
    }
  }

  /// The size along a dimension of the multiplication, which has `rank` of them.
  AffineExpr size(int64_t dim, int64_t rank) const {
    ArrayRef<AffineExpr> shape = shapeOf(views.empty() ? source : views.front()->getResult(0));
    int64_t own = dim - (rank - std::ssize(shape));
    return own < 0 ? getAffineConstantExpr(1, source.getContext()) : shape[own];
  }

  Value spell(Inside &b) const {
    Value value = source;
    for (Operation *view : llvm::reverse(views)) {
      Operation *copy = b.clone(*view);
      copy->setOperand(0, value);
      value = copy->getResult(0);
      value.setType(typeOf(value).with(dtypeOf(source)));
    }
    return value;
  }

  Value source;

private:
  /// Between the source and the multiplication, from the last to the first.
  SmallVector<Operation *> views;
};

/// A sum of the product of two factors. The result's dimensions are batches, then those that only
/// the left factor has, and then those that only the right one has.
struct Spelling {
  NodeOp node;
  ReduceOp sum;
  ElementwiseOp multiply;
  SmallVector<Factor, 2> factors;
  SmallVector<int64_t> batchDims;
  std::array<SmallVector<int64_t>, 2> ownDims;

  static std::optional<Spelling> match(NodeOp node) {
    auto sum = dyn_cast<ReduceOp>(node.getBody()->front());
    if (!sum || sum.getReduction() != Reduction::sum_ || !canMultiply(dtypeOf(sum)) ||
        !llvm::all_of(llvm::drop_begin(*node.getBody()), llvm::IsaPred<ReshapeOp, YieldOp>) ||
        node.getOpened() || !node.getLayout().isRowMajor())
      return std::nullopt;
    Value terms = sum.getSource();
    for (ConvertOp cast; (cast = onlyOpOf<ConvertOp>(terms)); terms = cast.getSource())
      if (!isTensor(cast.getSource()) || !canMultiply(dtypeOf(terms)) ||
          shapeOf(terms) != shapeOf(cast.getSource()))
        return std::nullopt;
    auto multiply = onlyOpOf<ElementwiseOp>(terms);
    if (!multiply || multiply.getFunction() != Function::mul_ || !canMultiply(dtypeOf(terms)) ||
        !llvm::all_of(multiply.getInputs(), isTensor))
      return std::nullopt;
    Spelling spelling = {node, sum, multiply};
    for (Value input : multiply.getInputs())
      spelling.factors.emplace_back(input);
    return spelling.sortDims() ? std::optional(spelling) : std::nullopt;
  }

  bool sortDims() {
    int64_t rank = multiply.getType().getRank();
    auto varies = [&](size_t side, int64_t dim) { return !isOne(factors[side].size(dim, rank)); };
    for (int64_t dim : llvm::reverse(llvm::seq(rank))) {
      bool isUnit = isOne(shapeOf(multiply)[dim]);
      if (llvm::is_contained(sum.getDims(), dim)) {
        if (!isUnit && (!varies(0, dim) || !varies(1, dim)))
          return false;
        continue;
      }
      if (isUnit)
        continue;
      if (ownDims[1].empty() && varies(0, dim))
        std::swap(factors[0], factors[1]);
      size_t side = varies(1, dim) ? 1 : 0;
      bool isOwn = varies(side, dim) && !varies(1 - side, dim) && batchDims.empty() &&
                   (side == 0 || ownDims[0].empty());
      if (ownDims[1].empty() && (!isOwn || side == 0))
        return false;
      SmallVector<int64_t> &dims = isOwn ? ownDims[side] : batchDims;
      dims.insert(dims.begin(), dim);
    }
    return !ownDims[1].empty();
  }

  AffineExpr extentOf(ArrayRef<int64_t> dims) {
    return productOf(llvm::map_to_vector(dims, [&](int64_t dim) { return shapeOf(multiply)[dim]; }),
                     node.getContext());
  }

  /// The batches, if there are any, and then a matrix of these.
  Shape matrixOf(ArrayRef<int64_t> rows, ArrayRef<int64_t> columns) {
    Shape shape = {extentOf(batchDims), extentOf(rows), extentOf(columns)};
    return Shape(ArrayRef(shape).drop_front(batchDims.empty() ? 1 : 0));
  }

  Value spellOperand(Inside &b, size_t side, const DType &dtype) {
    int64_t rank = multiply.getType().getRank();
    Shape sizes(llvm::map_range(llvm::seq(rank), [&](int64_t dim) {
      return llvm::is_contained(batchDims, dim) ? shapeOf(multiply)[dim]
                                                : factors[side].size(dim, rank);
    }));
    TensorType type = multiply.getType().with(sizes).with(dtype);
    Value value = ConvertOp::create(b, type, factors[side].spell(b));

    ArrayRef<int64_t> rows = side == 0 ? ArrayRef(ownDims[0]) : sum.getDims();
    ArrayRef<int64_t> columns = side == 0 ? sum.getDims() : ArrayRef(ownDims[1]);
    llvm::SetVector<int64_t> order(batchDims.begin(), batchDims.end());
    order.insert_range(rows);
    order.insert_range(columns);
    // The others have size 1, so they only need some place.
    auto varying = llvm::filter_to_vector(order, [&](int64_t dim) { return !isOne(sizes[dim]); });
    order.insert_range(llvm::seq(rank));
    if (!llvm::is_sorted(varying))
      value = PermuteOp::create(
          b, type.with(llvm::map_to_vector(order, [&](int64_t dim) { return sizes[dim]; })), value,
          order.getArrayRef());
    return ReshapeOp::create(b, type.with(matrixOf(rows, columns)), value);
  }

  void raise(unsigned weightSide) {
    const DType &left = dtypeOf(factors[0].source), &float32 = DType::named("float32");
    const DType &dtype =
        left.isHalf() && left == dtypeOf(factors[1].source) ? left : dtypeOf(multiply);
    TensorType type = sum.getType().with(matrixOf(ownDims[0], ownDims[1]));
    OpBuilder builder(node);
    Value product = createNode(builder, node, /*inner=*/true, [&](Inside &b) {
      Value lhs = spellOperand(b, 0, dtype), rhs = spellOperand(b, 1, dtype);
      // The terms of a weight's sum lie together.
      auto order = llvm::to_vector(llvm::seq(type.getRank()));
      if (weightSide == 1)
        std::swap(order[order.size() - 2], order.back());
      return ProductOp::create(b, dtype == dtypeOf(sum) ? type : type.with(float32), lhs, rhs,
                               Value(), b.getI64IntegerAttr(weightSide),
                               b.getDenseI64ArrayAttr(order));
    });
    node->replaceAllUsesWith(createNode(builder, node, /*inner=*/false, [&](Inside &b) {
      Value rounded = product.getType() == type ? product : ConvertOp::create(b, type, product);
      return ReshapeOp::create(b, node.getType(), rounded);
    }));
  }
};

} // namespace

LogicalResult raiseProducts(FuncOp function) {
  if (function.getTakesAll() || llvm::none_of(function.getOps<NodeOp>(), [](NodeOp node) {
        return Spelling::match(node).has_value();
      }))
    return success();
  Dataflow dataflow(function);
  Partition partition(dataflow, /*takesAll=*/false);
  CostModel costs(dataflow);
  // A sum inside a product's decode must stay there.
  DenseSet<Node *> inDecodes;
  SmallVector<std::pair<Spelling, unsigned>, 1> chosen;
  for (Node *node : llvm::reverse(dataflow.all())) {
    if (node->product)
      for (unsigned side : {0, 1}) {
        Value weights = sourceOfOperand(node->product, side);
        Group decode = partition.groupOf(weights);
        if (costs.packedBitsOf(weights, decode) > 0)
          inDecodes.insert_range(decode.nodes);
      }
    std::optional<Spelling> spelling =
        node->spelled ? Spelling::match(node->spelled) : std::nullopt;
    if (!spelling || inDecodes.contains(node) ||
        dataflow.exampleOf(spelling->extentOf(spelling->sum.getDims())) <
            (spelling->batchDims.empty() ? kLeastDepth : kLeastDepthOfBatch))
      continue;
    // The weights are the larger of the factors that are decoded.
    std::optional<unsigned> weightSide;
    Group decode;
    double most = 0;
    for (unsigned side : {1, 0}) {
      Value source = spelling->factors[side].source;
      Group own = partition.groupOf(source);
      if (spelling->ownDims[side].empty() || costs.packedBitsOf(source, own) == 0 ||
          costs.elementsOf(source) <= most || own.countArguments() >= CostModel::kMaxArguments)
        continue;
      std::tie(weightSide, decode, most) = std::tuple(side, own, costs.elementsOf(source));
    }
    if (!weightSide)
      continue;
    inDecodes.insert_range(decode.nodes);
    chosen.emplace_back(*spelling, *weightSide);
  }
  // From the last to the first, so that none holds a value that has been replaced.
  for (auto &[spelling, side] : chosen)
    spelling.raise(side);
  tidy(function);
  return success();
}

} // namespace fly::graph
