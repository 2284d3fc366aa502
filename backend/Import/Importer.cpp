#include "Import/Importer.h"

#include "Analysis/ValueFacts.h"
#include "Import/ElementImporter.h"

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
                                   IntegerAttr(), IntegerAttr());
    body = &kernel.getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(body);
  }

  void run() {
    for (std::optional<int64_t> fixed : specialization.symbols)
      bindings.symbols.push_back(fixed ? IndexExpr(*fixed) : newSymbol());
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
    auto products = llvm::to_vector(source.getOps<graph::ProductOp>());
    if (products.empty())
      buildMap(elements);
    else
      elements.contract(products, specialization.batch,
                        [&](const Indices &at) { storeOutputs(elements, at); });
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
      plain.push_back(stride.kind == Stride::Kind::Runtime ? newSymbol() : stride.value);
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
    Indices shape = bindings.shapeOf(result), strides(shape.size());
    IndexExpr stride = 1;
    for (int64_t dim : llvm::reverse(order)) {
      strides[dim] = stride;
      stride = stride * shape[dim];
    }
    outputs.emplace_back(addBuffer(result, strides, TensorView::kFullAlignment), strides);
  }

  void buildMap(ElementImporter &elements) {
    ArrayRef<int64_t> order = source.getOrder(0);
    Indices shape = bindings.shapeOf(source.getYielded().front()), extents, at(shape.size());
    for (int64_t dim : order)
      extents.push_back(shape[dim]);
    Block &mapBody = MapOp::create(b, elements.emitAll(extents)).getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(&mapBody);
    for (auto [dim, counter] : llvm::zip_equal(order, elements.addCounters(mapBody, extents)))
      at[dim] = counter;
    storeOutputs(elements, at);
  }

  void storeOutputs(ElementImporter &elements, ArrayRef<IndexExpr> at) {
    for (auto [result, storage] : llvm::zip_equal(source.getYielded(), outputs)) {
      auto &[buffer, strides] = storage;
      IndexExpr offset;
      for (auto [index, stride] : llvm::zip_equal(at, strides))
        offset = offset + index * stride;
      b.setLoc(result.getDefiningOp() ? result.getLoc() : source.getLoc());
      TypedValue element = elements.element(result, at);
      Value value = convert(b, element, *element.dtype).value;
      StoreOp::create(b, value, buffer, indices.emit(offset));
    }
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
  KernelImporter(*module, kernel, specialization).run();
  return module;
}

} // namespace fly
