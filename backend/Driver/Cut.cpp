#include "Driver/Cut.h"

#include "Driver/Cutter.h"
#include "Schedule/Attend/Attention.h"

namespace fly {
namespace {

bool needsReduction(Value value) {
  llvm::SetVector<Value> behind;
  behind.insert(value);
  for (size_t next = 0; next < behind.size(); ++next)
    if (Operation *op = behind[next].getDefiningOp())
      behind.insert_range(op->getOperands());
  return llvm::any_of(behind, [](Value each) { return each.getDefiningOp<graph::ReduceOp>(); });
}

} // namespace

bool prefersUnfused(const KernelInterface::Product &product, const Specialization &specialization,
                    const Machine &machine) {
  // Only a GPU's 16-bit product runs on matrix instructions, as the vendor's does.
  constexpr int64_t kLargestMatrixBatch = 256, kLargestVectorBatch = 64;
  if (specialization.general)
    return product.operands->isFloat();
  // Each row would get a decoded copy of its weights, and the vendor's product is never narrow.
  if (product.picksWeights || product.isNarrow)
    return false;
  if (!product.operands->isHalf() || (machine.isGpu() && machine.matrixFeatures.empty()))
    return specialization.batch > kLargestVectorBatch;
  // For a float32 result the vendor would multiply in float32.
  if (machine.isGpu())
    return specialization.batch > kLargestMatrixBatch && !product.widens;
  // Without bfloat16 instructions, torch's product takes over twice as long as ours.
  return !machine.widensHalfProducts && specialization.batch > kLargestVectorBatch;
}

bool prefersStoredActivations(const Specialization &specialization, const Machine &machine) {
  constexpr int64_t kLargestNormalisedBatch = 4;
  return machine.isGpu() && specialization.batch > kLargestNormalisedBatch;
}

bool hasSchedule(const KernelInterface::Attention &attention, const Machine &machine) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  AttentionShape shape = {attention.operands->storageType(&context),
                          1,
                          1,
                          attention.queries,
                          attention.depth,
                          attention.columns};
  return machine.isGpu() ? AttentionBlocking::choose(machine, shape).has_value() : suitsCpu(shape);
}

Cut Cut::aroundProducts(graph::KernelOp kernel) {
  Cutter cutter(kernel);
  // One product's weights are done with before the next one's are decoded.
  for (graph::ProductOp product : kernel.getOps<graph::ProductOp>())
    cutter.multiplyApart(product);
  return cutter.finish();
}

std::optional<Cut> Cut::afterActivations(graph::KernelOp kernel) {
  graph::ProductOp product = *kernel.getOps<graph::ProductOp>().begin();
  // The staging of a narrow product is that kernel.
  if (product.getNarrow() || !needsReduction(product.getActivations()))
    return std::nullopt;
  Cutter cutter(kernel);
  Value activations = product.getActivations();
  auto order = llvm::to_vector(llvm::seq(graph::typeOf(activations).getRank()));
  // The terms come last.
  if (product.getWeightSide() == 0)
    std::swap(order.back(), order.end()[-2]);
  cutter.store(activations, order);
  return cutter.finish();
}

} // namespace fly
