#include "Driver/Cut.h"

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

using Section = SmallVector<Result, 1>;

bool isPut(Value value) { return value.getDefiningOp<graph::PutOp>(); }

bool isTarget(Value value) {
  auto put = value.hasOneUse() ? dyn_cast<graph::PutOp>(*value.user_begin()) : nullptr;
  return put && put.getSource() == value;
}

SmallVector<int64_t> rowMajor(Value tensor) {
  return llvm::to_vector(llvm::seq(typeOf(tensor).getRank()));
}

class Cutter {
public:
  explicit Cutter(graph::KernelOp kernel) : kernel(kernel) {
    for (Value tensor : kernel.getTensors())
      stored[tensor] = bufferCount++;
  }

  void multiplyApart(graph::ProductOp product) {
    Cut::Multiply multiply = {{&dtypeOf(product), ArrayRef<int64_t>(rowMajor(product)).vec(),
                               formulasOf(graph::shapeOf(product))}};
    for (Value operand : product.getOperands()) {
      SmallVector<int64_t> order = rowMajor(operand);
      if (operand == product.getWeights())
        order = llvm::to_vector(*product.getWeightOrder());
      multiply.inputs.push_back(bufferOf({operand, &dtypeOf(product), order}));
    }
    cut.steps.emplace_back(multiply);
    stored[product] = bufferCount++;
  }

  void storeActivations(graph::ProductOp product) {
    Value activations = product.getActivations();
    SmallVector<int64_t> order = rowMajor(activations);
    // The terms come last.
    if (product.getWeightSide() == 0)
      std::swap(order.back(), order.end()[-2]);
    size_t buffer = bufferOf({activations, &dtypeOf(activations), order});
    stored[activations] = buffer;
  }

  /// What has not been stored goes into one last kernel.
  Cut finish() {
    SmallVector<Section> rest;
    size_t next = bufferCount;
    for (OperandRange results : kernel.getResultsBySection()) {
      Section section;
      for (auto [position, value] : llvm::enumerate(results)) {
        auto order = llvm::to_vector(kernel.getOrder(results.getBeginOperandIndex() + position));
        if (value.getDefiningOp<graph::ProductOp>() && stored.contains(value) &&
            order == rowMajor(value) && !llvm::is_contained(cut.outputs, stored[value])) {
          cut.outputs.push_back(stored[value]);
          continue;
        }
        section.push_back({value, &dtypeOf(value), order});
        if (!isPut(value))
          cut.outputs.push_back(next++);
      }
      if (!section.empty())
        rest.push_back(section);
    }
    if (!rest.empty())
      addPart(rest);
    return std::move(cut);
  }

private:
  size_t bufferOf(const Result &operand) {
    if (isa<BlockArgument>(operand.value) && !kernel.isHostScalar(operand.value) &&
        dtypeOf(operand.value) == *operand.dtype)
      return stored[operand.value];
    auto [known, isNew] = computed.try_emplace({operand.value, operand.dtype}, bufferCount);
    if (isNew)
      addPart(Section{operand});
    return known->second;
  }

  /// A kernel that computes the results from what has been stored.
  void addPart(ArrayRef<Section> sections) {
    Section results;
    for (const Section &section : sections)
      results.append(section);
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
    auto arguments = llvm::filter_to_vector(needed, [&](Value it) { return stored.contains(it); });
    // As in any kernel, those that are written in place come last.
    std::ranges::stable_partition(arguments, [](Value each) { return !isTarget(each); });
    for (Value value : arguments) {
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
      Value own = values.lookup(value);
      if (!isPut(value)) {
        ++bufferCount;
        // A result is an op's, even if it only copies.
        if (dtypeOf(value) != *dtype || isa<BlockArgument>(own))
          own = graph::ConvertOp::create(b, kernel.getLoc(), typeOf(value).with(*dtype), own);
      }
      yielded.push_back(own);
      orders.push_back(b.getDenseI64ArrayAttr(order));
    }
    graph::YieldOp::create(b, kernel.getLoc(), yielded);
    part->setOrdersAttr(b.getArrayAttr(orders));
    part->setHostScalars(hostScalars);
    part->setSections(
        llvm::map_to_vector(sections, [](const Section &each) -> int64_t { return each.size(); }));
    cut.steps.emplace_back(Cut::Part{describe(*part), KernelInterface(*part), inputs});
  }

  graph::KernelOp kernel;
  Cut cut;
  size_t bufferCount = 0;
  /// The buffers of the inputs and the products, and of the products' other operands.
  DenseMap<Value, size_t> stored;
  DenseMap<std::pair<Value, const DType *>, size_t> computed;
};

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
    return true;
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

Cut Cut::aroundProducts(graph::KernelOp kernel) {
  Cutter cutter(kernel);
  // One product's weights are done with before the next one's are decoded.
  for (graph::ProductOp product : kernel.getOps<graph::ProductOp>())
    cutter.multiplyApart(product);
  return cutter.finish();
}

std::optional<Cut> Cut::afterActivations(graph::KernelOp kernel) {
  graph::ProductOp product = *kernel.getOps<graph::ProductOp>().begin();
  if (!needsReduction(product.getActivations()))
    return std::nullopt;
  Cutter cutter(kernel);
  cutter.storeActivations(product);
  return cutter.finish();
}

} // namespace fly
