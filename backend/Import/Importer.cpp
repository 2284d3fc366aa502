#include "Import/Importer.h"

#include "Analysis/ValueFacts.h"
#include "Import/AttentionImporter.h"
#include "Import/ContractImporter.h"
#include "Support/Error.h"

namespace fly {
namespace {

using Stride = Specialization::Stride;

class KernelImporter {
public:
  KernelImporter(ModuleOp module, graph::KernelOp source, const Specialization &specialization)
      : source(source), specialization(specialization), b(source.getLoc(), module.getContext()),
        indices(b, b.getIndexType()) {
    b.setInsertionPointToStart(module.getBody());
    auto kernel = KernelOp::create(b, "kernel", specialization.wide, AffineMapAttr(), IntegerAttr(),
                                   IntegerAttr(), IntegerAttr(), IntegerAttr());
    body = &kernel.getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(body);
  }

  /// Gives the worst use that a section makes of its products.
  RowUse run() {
    for (std::optional<int64_t> fixed : specialization.symbols)
      bindings.symbols.push_back(fixed ? IndexExpr(*fixed) : newSymbol());
    for (auto [shape, dim, value] : specialization.tinySizes)
      bindings.knownSizes.emplace_back(KernelInterface(source).shapes[shape][dim], value);
    for (BlockArgument tensor : source.getTensors())
      if (!source.isHostScalar(tensor))
        addInput(tensor);
    for (auto [position, result] : llvm::enumerate(source.getYielded()))
      addOutput(result, source.getOrder(position));
    for (int64_t id = 0; id < bindings.firstFreeId; ++id)
      indices.bind(id, addArgument(b.getIndexType()));
    for (Value integer : source.getIntegers())
      bindings.arguments[integer] = addArgument(b.getI64Type());
    for (Value tensor : source.getTensors())
      if (source.isHostScalar(tensor))
        bindings.arguments[tensor] = addArgument(b.getI64Type());

    EagerSetting setting = {source.getDevice() != "cpu", &DType::named(source.getDefaultFloat())};
    ElementImporter elements(b, indices, setting, bindings);
    RowUse worst = RowUse::Once;
    for (OperandRange results : source.getResultsBySection())
      worst = std::max(worst, buildSection(elements, results));
    return worst;
  }

private:
  Value addArgument(Type type) { return body->addArgument(type, b.getUnknownLoc()); }

  IndexExpr newSymbol() {
    return IndexExpr::variable(bindings.firstFreeId++,
                               ValueFacts::symbolRange(specialization.wide));
  }

  Value addBuffer(Value tensor, ArrayRef<IndexExpr> strides, unsigned alignment) {
    auto toAffine = [&](ArrayRef<IndexExpr> sizes) {
      return llvm::map_to_vector(sizes, [&](auto &size) { return size.toAffine(b.getContext()); });
    };
    return addArgument(
        BufferType::get(b.getContext(), graph::dtypeOf(tensor).storageType(b.getContext()),
                        toAffine(bindings.shapeOf(tensor)), toAffine(strides), alignment));
  }

  void addInput(BlockArgument tensor) {
    ArrayRef<Stride> classes = specialization.strides[tensor.getArgNumber()];
    Indices shape = bindings.shapeOf(tensor), plain, strides;
    for (const Stride &stride : classes)
      plain.push_back(stride.kind == Stride::Kind::Runtime ? newSymbol() * stride.value
                                                           : stride.value);
    for (size_t dim = 0; dim < classes.size(); ++dim) {
      IndexExpr spanned = 1;
      size_t inner = dim;
      for (; classes[inner].kind == Stride::Kind::Spans; inner = classes[inner].value)
        spanned = spanned * shape[classes[inner].value];
      strides.push_back(spanned * plain[inner]);
    }
    bindings.arguments[tensor] =
        addBuffer(tensor, strides, specialization.alignments[tensor.getArgNumber()]);
    bindings.strides[tensor] = strides;
  }

  void addOutput(Value result, ArrayRef<int64_t> order) {
    if (auto put = result.getDefiningOp<graph::PutOp>()) {
      outputs.emplace_back(bindings.arguments.at(put.getSource()),
                           bindings.strides.at(put.getSource()));
      return;
    }
    Indices shape = bindings.shapeOf(result), strides(shape.size());
    IndexExpr stride = 1;
    for (int64_t dim : llvm::reverse(order)) {
      strides[dim] = stride;
      stride = stride * shape[dim];
    }
    outputs.emplace_back(addBuffer(result, strides, TensorView::kFullAlignment), strides);
  }

  RowUse buildSection(ElementImporter &elements, OperandRange results) {
    if (auto attention = results.front().getDefiningOp<graph::AttentionOp>()) {
      importAttention(b, elements, bindings, attention, specialization.batch,
                      [&](ArrayRef<IndexExpr> at, Value value) { storeAt(0, at, value); });
      return RowUse::Once;
    }
    auto store = [&](ArrayRef<IndexExpr> at) { storeOutputs(elements, results, at); };
    Indices shape = bindings.shapeOf(graph::storedFor(results.front()));
    if (!productsBehind(results).empty())
      return importContract(b, indices, elements, bindings, {results, specialization.batch, store});

    auto order = llvm::to_vector(llvm::seq(std::ssize(shape)));
    if (!results.front().getDefiningOp<graph::PutOp>())
      order.assign(source.getOrder(results.getBeginOperandIndex()));
    Indices extents, at(shape.size());
    for (int64_t dim : order)
      extents.push_back(shape[dim]);
    elements.inside(MapOp::create(b, elements.emitAll(extents)).getBodyRegion(), [&](Block &map) {
      for (auto [dim, counter] : llvm::zip_equal(order, elements.addCounters(map, extents)))
        at[dim] = counter;
      store(at);
    });
    return RowUse::Once;
  }

  void storeOutputs(ElementImporter &elements, OperandRange results, ArrayRef<IndexExpr> at) {
    for (auto [position, result] : llvm::enumerate(results)) {
      b.setLoc(result.getDefiningOp() ? result.getLoc() : source.getLoc());
      auto put = result.getDefiningOp<graph::PutOp>();
      Indices target = put ? elements.targetOf(put, at) : Indices(at);
      TypedValue element = elements.element(graph::storedFor(result), at);
      storeAt(results.getBeginOperandIndex() + position, target,
              convert(b, element, *element.dtype).value);
    }
  }

  void storeAt(size_t output, ArrayRef<IndexExpr> at, Value value) {
    auto &[buffer, strides] = outputs[output];
    IndexExpr offset;
    for (auto [index, stride] : llvm::zip_equal(at, strides))
      offset = offset + index * stride;
    StoreOp::create(b, value, buffer, indices.emit(offset));
  }

  graph::KernelOp source;
  const Specialization &specialization;
  Builder b;
  IndexEmitter indices;
  Block *body;
  Bindings bindings;
  SmallVector<std::pair<Value, Indices>, 2> outputs;
};

} // namespace

OwningOpRef<ModuleOp> importKernel(graph::KernelOp kernel, const Specialization &specialization) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(kernel.getContext()));
  if (KernelImporter(*module, kernel, specialization).run() == RowUse::AcrossColumns)
    fail("each element of a kernel must read its products in a column of its own");
  return module;
}

OwningOpRef<ModuleOp> importIfRowsAreUsedOnce(graph::KernelOp kernel) {
  Specialization anySizes = {.batch = 1};
  anySizes.symbols.resize(kernel.getSymbols());
  for (Value tensor : kernel.getTensors()) {
    std::vector<Stride> &strides = anySizes.strides.emplace_back();
    for (int64_t inner = 1, rank = graph::typeOf(tensor).getRank(); inner <= rank; ++inner)
      strides.push_back(inner < rank ? Stride{Stride::Kind::Spans, inner}
                                     : Stride{Stride::Kind::Fixed, 1});
    anySizes.alignments.push_back(graph::dtypeOf(tensor).bytes);
  }
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(kernel.getContext()));
  return KernelImporter(*module, kernel, anySizes).run() == RowUse::Once ? std::move(module)
                                                                         : nullptr;
}

} // namespace fly
