#include "Driver/Cutter.h"

#include "Driver/Description.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

using graph::dtypeOf, graph::typeOf;

bool isPut(Value value) { return value.getDefiningOp<graph::PutOp>(); }

bool isTarget(Value value) {
  auto put = value.hasOneUse() ? dyn_cast<graph::PutOp>(*value.user_begin()) : nullptr;
  return put && put.getSource() == value;
}

SmallVector<int64_t> rowMajor(Value tensor) {
  return llvm::to_vector(llvm::seq(typeOf(tensor).getRank()));
}

} // namespace

Cutter::Cutter(graph::KernelOp kernel) : kernel(kernel) {
  for (Value tensor : kernel.getTensors())
    stored[tensor] = bufferCount++;
}

void Cutter::multiplyApart(graph::ProductOp product) {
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

void Cutter::store(Value tensor, ArrayRef<int64_t> order) {
  size_t buffer = bufferOf({tensor, &dtypeOf(tensor), llvm::to_vector(order)});
  stored[tensor] = buffer;
}

Cut Cutter::finish() {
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

size_t Cutter::bufferOf(const Result &operand) {
  if (isa<BlockArgument>(operand.value) && !kernel.isHostScalar(operand.value) &&
      dtypeOf(operand.value) == *operand.dtype)
    return stored[operand.value];
  auto [known, isNew] = computed.try_emplace({operand.value, operand.dtype}, bufferCount);
  if (isNew)
    addPart(Section{operand});
  return known->second;
}

void Cutter::addPart(ArrayRef<Section> sections) {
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
  // As in any kernel, those that are written in place come last.
  SmallVector<Value> arguments;
  for (bool isWritten : {false, true})
    llvm::copy_if(needed, std::back_inserter(arguments),
                  [&](Value it) { return stored.contains(it) && isTarget(it) == isWritten; });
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

} // namespace fly
