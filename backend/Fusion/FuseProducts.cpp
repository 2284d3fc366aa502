#include "Fusion/Epilogues.h"
#include "Fusion/Outliner.h"
#include "Fusion/Partition.h"
#include "Fusion/Passes.h"
#include "Fusion/Products.h"
#include "Fusion/Prologues.h"
#include "Fusion/SharedLaunches.h"

namespace fly::graph {
namespace {

class ProductFinder {
public:
  explicit ProductFinder(Dataflow &dataflow)
      : dataflow(dataflow), partition(dataflow, /*takesAll=*/false), costs(dataflow) {}

  /// Fills in a kernel of the product and its decode, or says why the product is not ours.
  std::string claim(Node *node, Group &kernel) {
    ProductOp product = node->product;
    std::optional<unsigned> side = findWeights(node, kernel);
    if (!side)
      return "neither matrix is decoded from packed data";
    if (!llvm::all_of(product.getOperands(), [](Value each) { return canMultiply(dtypeOf(each)); }))
      return "only float16, bfloat16 and float32 products are fused";
    for (unsigned position = 0; position < product.getNumOperands(); ++position) {
      Value source = sourceOfOperand(product, position);
      if (position == *side)
        continue;
      if (!kernel.nodes.contains(dataflow.producerOf(source)))
        kernel.inputs.insert(source);
      else if (!node->isOpened())
        return "its activations or its bias are part of the decode";
    }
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
    for (unsigned side : {1, 0}) {
      Value weights = sourceOfOperand(product, side);
      decode = partition.groupOf(weights);
      if (!decode.nodes.empty() && costs.packedBitsOf(weights, decode) > 0)
        return side;
    }
    return std::nullopt;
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
  Dataflow dataflow(function);
  ProductFinder finder(dataflow);
  std::vector<Group> products;
  DenseMap<Operation *, std::string> reasons;
  for (Node *node : dataflow.all()) {
    if (!node->product)
      continue;
    Group kernel;
    if (std::string reason = finder.claim(node, kernel); reason.empty())
      products.push_back(std::move(kernel));
    else if (node->isOpened())
      return emitError(node->op->getLoc(), "a product cannot be compiled, as ") << reason;
    else
      reasons[node->op] = reason;
  }
  DenseSet<Node *> prologues = addPrologues(dataflow, products);
  outlineKernels(function, shareLaunches(dataflow, addEpilogues(dataflow, products, prologues)));
  for (NodeOp node : llvm::to_vector(function.getOps<NodeOp>()))
    if (reasons.contains(node) && !node.getOps<ProductOp>().empty())
      refuse(node, reasons[node]);
  return success();
}

} // namespace fly::graph
