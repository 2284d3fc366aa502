#include "Driver/UnfusedProduct.h"

#include "Driver/Description.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

using graph::dtypeOf, graph::typeOf;

struct Result {
  Value value;
  const DType *dtype;
  SmallVector<int64_t> order;
};

class Cutter {
public:
  Cutter(graph::KernelOp kernel, UnfusedProduct &cut) : kernel(kernel), cut(cut) {
    for (Value tensor : kernel.getTensors())
      stored[tensor] = bufferCount++;
  }

  /// One product's weights are done with before the next one's are decoded.
  void run() {
    for (graph::ProductOp product : kernel.getOps<graph::ProductOp>()) {
      UnfusedProduct::Multiply multiply = {&dtypeOf(product), {}};
      for (Value operand : product.getOperands()) {
        auto order = llvm::to_vector(llvm::seq(typeOf(operand).getRank()));
        if (operand == product.getWeights())
          order = llvm::to_vector(*product.getWeightOrder());
        multiply.inputs.push_back(bufferOf({operand, multiply.dtype, order}));
      }
      cut.steps.emplace_back(multiply);
      stored[product] = bufferCount++;
    }
    SmallVector<Result, 1> epilogue;
    for (auto [position, value] : llvm::enumerate(kernel.getYielded())) {
      bool isReady = value.getDefiningOp<graph::ProductOp>() &&
                     !llvm::is_contained(cut.outputs, stored[value]);
      cut.outputs.push_back(isReady ? stored[value] : bufferCount + epilogue.size());
      if (!isReady)
        epilogue.push_back({value, &dtypeOf(value), llvm::to_vector(kernel.getOrder(position))});
    }
    if (!epilogue.empty())
      addPart(epilogue);
  }

private:
  size_t bufferOf(const Result &operand) {
    if (isa<BlockArgument>(operand.value) && !kernel.isHostScalar(operand.value) &&
        dtypeOf(operand.value) == *operand.dtype)
      return stored[operand.value];
    auto [known, isNew] = computed.try_emplace({operand.value, operand.dtype}, bufferCount);
    if (isNew)
      addPart(operand);
    return known->second;
  }

  /// A kernel that computes the results from what has been stored.
  void addPart(ArrayRef<Result> results) {
    llvm::SetVector<Value> needed;
    for (const Result &result : results)
      needed.insert(result.value);
    for (size_t next = 0; next < needed.size(); ++next)
      if (Operation *op = needed[next].getDefiningOp(); op && !stored.contains(needed[next]))
        needed.insert_range(op->getOperands());

    OwningOpRef<graph::KernelOp> part = cast<graph::KernelOp>(kernel->cloneWithoutRegions());
    Block &body = part->getBodyRegion().emplaceBlock();
    auto b = OpBuilder::atBlockEnd(&body);
    IRMapping values;
    SmallVector<size_t> inputs;
    SmallVector<int64_t> hostScalars;
    for (Value value : needed) {
      if (!stored.contains(value))
        continue;
      if (kernel.isHostScalar(value))
        hostScalars.push_back(std::ssize(inputs));
      inputs.push_back(stored[value]);
      values.map(value, body.addArgument(value.getType(), b.getUnknownLoc()));
    }
    for (Value integer : kernel.getIntegers())
      values.map(integer, body.addArgument(integer.getType(), b.getUnknownLoc()));
    for (Operation &op : kernel.getBody()->without_terminator())
      if (needed.contains(op.getResult(0)) && !stored.contains(op.getResult(0)))
        b.clone(op, values);

    SmallVector<Value> yielded;
    SmallVector<Attribute> orders;
    for (const auto &[value, dtype, order] : results) {
      yielded.push_back(graph::ConvertOp::create(b, kernel.getLoc(), typeOf(value).with(*dtype),
                                                 values.lookup(value)));
      orders.push_back(b.getDenseI64ArrayAttr(order));
    }
    graph::YieldOp::create(b, kernel.getLoc(), yielded);
    part->setOrdersAttr(b.getArrayAttr(orders));
    part->setHostScalars(hostScalars);
    cut.steps.emplace_back(UnfusedProduct::Part{describe(*part), KernelInterface(*part), inputs});
    bufferCount += results.size();
  }

  graph::KernelOp kernel;
  UnfusedProduct &cut;
  size_t bufferCount = 0;
  /// The buffers of the inputs and the products, and of the products' other operands.
  DenseMap<Value, size_t> stored;
  DenseMap<std::pair<Value, const DType *>, size_t> computed;
};

} // namespace

bool prefersUnfused(const KernelInterface::Product &product, const Specialization &specialization,
                    const Machine &machine) {
  // Only a GPU's 16-bit product runs on matrix instructions, as the vendor's does.
  constexpr int64_t kLargestMatrixBatch = 256, kLargestVectorBatch = 64;
  if (specialization.general)
    return true;
  if (!product.operands->isHalf())
    return specialization.batch > kLargestVectorBatch;
  // For a float32 result the vendor would multiply in float32.
  if (machine.isGpu())
    return specialization.batch > kLargestMatrixBatch && !product.widens;
  // Without bfloat16 instructions, torch's product takes over twice as long as ours.
  return !machine.widensHalfProducts && specialization.batch > kLargestVectorBatch;
}

UnfusedProduct::UnfusedProduct(graph::KernelOp kernel) { Cutter(kernel, *this).run(); }

} // namespace fly
