#include "Fusion/Epilogues.h"
#include "Fusion/Gathers.h"
#include "Fusion/Outliner.h"
#include "Fusion/Partition.h"
#include "Fusion/Passes.h"
#include "Fusion/Products.h"
#include "Fusion/Prologues.h"
#include "Fusion/Quantisers.h"
#include "Fusion/SharedLaunches.h"

namespace fly::graph {
namespace {

class ProductFinder {
public:
  explicit ProductFinder(Dataflow &dataflow)
      : dataflow(dataflow), partition(dataflow, /*takesAll=*/false), costs(dataflow) {}

  bool isPacked(Node *node) {
    Group decode;
    return findWeights(node, decode).has_value();
  }

  /// Fills in a kernel of the product and its decode, or says why the product is not ours.
  std::string claim(Node *node, Group &kernel, bool takesDense) {
    ProductOp product = node->product;
    std::optional<unsigned> side = findWeights(node, kernel);
    if (!side && product.getNarrow())
      return "its weights are stored by columns, which the vendor's product reads faster";
    if (!side && takesDense)
      side = findDenseWeights(node, kernel);
    if (!side)
      return "neither matrix is decoded from packed data";
    if (!product.getNarrow() &&
        !llvm::all_of(product.getOperands(), [](Value each) { return canMultiply(dtypeOf(each)); }))
      return "only products of float16, bfloat16, float32 and 8-bit numbers are fused";
    for (unsigned position = 0; position < product.getNumOperands(); ++position) {
      Value source = sourceOfOperand(product, position);
      if (position == *side)
        continue;
      if (!kernel.nodes.contains(dataflow.producerOf(source)))
        kernel.inputs.insert(source);
      else if (!node->isOpened())
        return "its activations or its bias are part of the decode";
    }
    // Such as the index that picks its weights, or the scales of its result.
    for (Value tensor : node->tensors)
      if (!kernel.nodes.contains(dataflow.producerOf(tensor)))
        kernel.inputs.insert(tensor);
    if (kernel.countArguments() > CostModel::kMaxArguments)
      return llvm::formatv("its decode needs over {0} arguments", CostModel::kMaxArguments);
    kernel.nodes.insert(node);
    kernel.roots = {node};
    product.setWeight(*side);
    if (!product.getWeightOrder())
      product.setWeightOrder(
          layoutOf(sourceOfOperand(product, *side)).orderOf(product.getType().getRank()));
    return "";
  }

private:
  std::optional<unsigned> findWeights(Node *node, Group &decode) {
    ProductOp product = node->product;
    // Our own ops have their weights on the right, however few bits those take.
    if (node->isOpened() || product.getWeight()) {
      unsigned side = product.getWeight().value_or(1);
      decode = partition.groupOf(sourceOfOperand(product, side));
      return side;
    }
    if (product.getNarrow())
      return findNarrowWeights(product, decode);
    for (unsigned side : {1, 0}) {
      // The matrices that a node picks by index are its weights, or it is not ours.
      if (side == 0 && node->has<IndexOp>())
        break;
      Value weights = sourceOfOperand(product, side);
      decode = partition.groupOf(weights);
      if (!decode.nodes.empty() && costs.packedBitsOf(weights, decode) > 0)
        return side;
    }
    return std::nullopt;
  }

  std::optional<unsigned> findNarrowWeights(ProductOp product, Group &decode) {
    bool isSwapped = isQuantised(dataflow, sourceOfOperand(product, 1)) &&
                     !isQuantised(dataflow, sourceOfOperand(product, 0));
    unsigned side = isSwapped ? 0 : 1;
    Value weights = sourceOfOperand(product, side);
    decode = partition.groupOf(weights);
    int64_t rank = product.getType().getRank();
    if (dataflow.producerOf(weights)->viewsInput() && !isOne(shapeOf(weights)[rank - 2 + side]) &&
        layoutOf(weights).orderOf(rank).back() != rank - 1 - side)
      return std::nullopt;
    return side;
  }

  /// Of a product that only reads a stored matrix, for a batch that cannot grow. The vendor's
  /// kernel reads it as fast, but takes on none of the work around it.
  std::optional<unsigned> findDenseWeights(Node *node, Group &decode) {
    constexpr int64_t kMostColumns = 8;
    ProductOp product = node->product;
    Value weights = sourceOfOperand(product, 1);
    auto batch = dyn_cast<AffineConstantExpr>(shapeOf(product).front());
    if (product.getType().getRank() != 2 || !dtypeOf(weights).isHalf() || !batch ||
        batch.getValue() > kMostColumns || node->inBackward)
      return std::nullopt;
    decode = Group();
    decode.inputs.insert(weights);
    return dataflow.producerOf(weights)->viewsInput() ? std::optional(1U) : std::nullopt;
  }

  Dataflow &dataflow;
  Partition partition;
  CostModel costs;
};

} // namespace

LogicalResult fuseProducts(FuncOp function) {
  if (llvm::all_of(function.getOps<NodeOp>(),
                   [](NodeOp node) { return node.getOps<ProductOp>().empty(); }))
    return success();
  storeCountedIndices(function);
  narrowWidenedProducts(function);
  mergeQuantisers(function);
  Dataflow dataflow(function);
  ProductFinder finder(dataflow);
  std::vector<Group> products;
  DenseMap<Operation *, std::string> reasons;
  auto nodes = llvm::filter_to_vector(dataflow.all(), [](Node *node) { return node->product; });
  // A graph with no packed product is left as Inductor would have it.
  bool hasPacked = llvm::any_of(nodes, [&](Node *node) { return finder.isPacked(node); });
  for (Node *node : nodes) {
    Group kernel;
    if (std::string reason = finder.claim(node, kernel, hasPacked); reason.empty())
      products.push_back(std::move(kernel));
    else if (node->isOpened())
      return emitError(node->op->getLoc(), "a product cannot be compiled, as ") << reason;
    else
      reasons[node->op] = reason;
  }
  DenseSet<Node *> prologues = addPrologues(dataflow, products);
  prologues.insert_range(addQuantisers(dataflow, products));
  std::vector<Group> kernels = shareLaunches(dataflow, addEpilogues(dataflow, products, prologues));
  DenseSet<Node *> claimed;
  for (const Group &kernel : kernels)
    claimed.insert_range(kernel.nodes);
  for (Group &kernel : kernels)
    if (llvm::any_of(kernel.nodes,
                     [](Node *node) { return node->product && hasSingleColumns(node->product); }))
      inlineGathers(dataflow, kernel, claimed, /*computes=*/false);
  outlineKernels(function, kernels);
  for (NodeOp node : llvm::to_vector(function.getOps<NodeOp>()))
    if (reasons.contains(node) && !node.getOps<ProductOp>().empty())
      refuse(node, reasons[node]);
  return success();
}

} // namespace fly::graph
