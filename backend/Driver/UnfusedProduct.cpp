#include "Driver/UnfusedProduct.h"

namespace fly {
namespace {

using Kind = RegionOperand::Kind;

size_t positionOfInput(const RegionGraph &region, int64_t node) {
  return llvm::find(region.inputs, node) - region.inputs.begin();
}

/// What `output` needs, with the product as an input.
RegionPart partFor(const RegionGraph &whole, RegionOutput output) {
  std::vector<bool> needed(output.node + 1);
  needed.back() = true;
  for (int64_t id = output.node; id >= 0; --id)
    if (needed[id] && &whole.nodes[id] != whole.product())
      for (const RegionOperand &operand : whole.nodes[id].operands)
        if (operand.kind == Kind::Node)
          needed[operand.value] = true;

  RegionPart part = {whole, {}};
  RegionGraph &region = part.region;
  region.nodes.clear();
  region.inputs.clear();
  std::vector<int64_t> renumbered(needed.size());
  for (int64_t id = 0; id <= output.node; ++id) {
    if (!needed[id])
      continue;
    renumbered[id] = std::ssize(region.nodes);
    RegionNode &node = region.nodes.emplace_back(whole.nodes[id]);
    if (node.op == "product")
      node = {.op = "input", .dtype = node.dtype, .shape = node.shape};
    for (RegionOperand &operand : node.operands)
      if (operand.kind == Kind::Node)
        operand.value = renumbered[operand.value];
    if (node.op == "input" || node.op == "host_scalar") {
      region.inputs.push_back(renumbered[id]);
      part.inputs.push_back(positionOfInput(whole, id));
    }
  }
  region.outputs = {{renumbered.back(), output.order}};
  return part;
}

} // namespace

bool prefersUnfused(const RegionGraph &region, const Specialization &specialization,
                    const Machine &machine) {
  // Only a GPU's 16-bit product runs on matrix instructions, as the vendor's does.
  constexpr int64_t kLargestMatrixBatch = 256, kLargestVectorBatch = 64;
  const RegionNode *product = region.product();
  if (!product)
    return false;
  if (specialization.general)
    return true;
  if (!product->dtype->isHalf())
    return specialization.batch > kLargestVectorBatch;
  if (machine.isGpu())
    return specialization.batch > kLargestMatrixBatch;
  // Without bfloat16 instructions, torch's product takes over twice as long as ours.
  return !machine.widensHalfProducts && specialization.batch > kLargestVectorBatch;
}

UnfusedProduct::UnfusedProduct(const RegionGraph &region) {
  const RegionNode &product = *region.product();
  ProductOptions options(product);
  decode = partFor(region,
                   {product.operands[options.weight].value, llvm::to_vector(options.weightOrder)});
  if (&region.nodes[region.outputs.front().node] != &product)
    epilogue = partFor(region, region.outputs.front());
  for (const RegionOperand &operand : product.operands)
    operands.emplace_back(positionOfInput(region, operand.value));
  operands[options.weight].reset();
}

} // namespace fly
