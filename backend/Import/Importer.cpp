#include "Import/Importer.h"

#include "Analysis/ValueFacts.h"
#include "Import/ElementImporter.h"

namespace fly {
namespace {

using Stride = Specialization::Stride;

class KernelImporter {
public:
  KernelImporter(ModuleOp module, const RegionGraph &region, const Specialization &specialization)
      : region(region), specialization(specialization), b(module.getLoc(), module.getContext()),
        indices(b, b.getIndexType()) {
    b.setInsertionPointToStart(module.getBody());
    auto kernel = KernelOp::create(b, "kernel", specialization.wide, AffineMapAttr(), IntegerAttr(),
                                   IntegerAttr(), IntegerAttr());
    body = &kernel.getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(body);
  }

  void run() {
    bindings.batch = specialization.batch;
    for (std::optional<int64_t> fixed : specialization.symbols)
      bindings.symbols.push_back(fixed ? IndexExpr(*fixed) : newSymbol());
    for (auto [position, node] : llvm::enumerate(region.inputs))
      if (region.nodes[node].op == "input")
        addInput(position, node);
    for (const RegionOutput &output : region.outputs)
      addOutput(output);
    for (int64_t id = 0; id < bindings.firstFreeId; ++id)
      indices.bind(id, addArgument(b.getIndexType()));
    for (int64_t position = 0; position < region.integerCount; ++position)
      bindings.integers.push_back(addArgument(b.getI64Type()));
    for (int64_t node : region.inputs)
      if (region.nodes[node].op == "host_scalar")
        bindings.inputs[node] = addArgument(b.getI64Type());
    buildMap();
  }

private:
  Value addArgument(Type type) { return body->addArgument(type, b.getLoc()); }

  IndexExpr newSymbol() {
    return IndexExpr::variable(bindings.firstFreeId++,
                               ValueFacts::symbolRange(specialization.wide));
  }

  Value addBuffer(const RegionNode &node, ArrayRef<IndexExpr> strides, unsigned alignment) {
    auto toAffine = [&](ArrayRef<IndexExpr> sizes) {
      return llvm::map_to_vector(sizes, [&](auto &size) { return size.toAffine(b.getContext()); });
    };
    return addArgument(BufferType::get(b.getContext(), node.dtype->storageType(b.getContext()),
                                       toAffine(bindings.shape(node)), toAffine(strides),
                                       alignment));
  }

  void addInput(size_t position, int64_t node) {
    ArrayRef<Stride> classes = specialization.strides[position];
    Indices shape = bindings.shape(region.nodes[node]), plain, strides;
    for (const Stride &stride : classes)
      plain.push_back(stride.kind == Stride::Kind::Runtime ? newSymbol() : stride.value);
    for (size_t dim = 0; dim < classes.size(); ++dim) {
      IndexExpr spanned = 1;
      size_t inner = dim;
      for (; classes[inner].kind == Stride::Kind::Spans; inner = classes[inner].value)
        spanned = spanned * shape[classes[inner].value];
      strides.push_back(spanned * plain[inner]);
    }
    bindings.inputs[node] =
        addBuffer(region.nodes[node], strides, specialization.alignments[position]);
    bindings.strides[node] = strides;
  }

  void addOutput(const RegionOutput &output) {
    const RegionNode &node = region.nodes[output.node];
    Indices shape = bindings.shape(node), strides(shape.size());
    IndexExpr stride = 1;
    for (int64_t dim : llvm::reverse(output.order)) {
      strides[dim] = stride;
      stride = stride * shape[dim];
    }
    outputs.emplace_back(addBuffer(node, strides, TensorView::kFullAlignment), strides);
  }

  void buildMap() {
    const RegionOutput &first = region.outputs.front();
    Indices shape = bindings.shape(region.nodes[first.node]), extents, at(shape.size());
    for (int64_t dim : first.order)
      extents.push_back(shape[dim]);

    ElementImporter elements(b, indices, region, bindings);
    if (const RegionNode *product = region.product()) {
      elements.contract(product - region.nodes.data(),
                        [&](const Indices &place) { storeOutputs(elements, place); });
      return;
    }
    Block &mapBody = MapOp::create(b, elements.emitAll(extents)).getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(&mapBody);
    for (auto [dim, counter] : llvm::zip_equal(first.order, elements.addCounters(mapBody, extents)))
      at[dim] = counter;
    storeOutputs(elements, at);
  }

  void storeOutputs(ElementImporter &elements, ArrayRef<IndexExpr> at) {
    for (auto [output, storage] : llvm::zip_equal(region.outputs, outputs)) {
      auto &[buffer, strides] = storage;
      IndexExpr offset;
      for (auto [index, stride] : llvm::zip_equal(at, strides))
        offset = offset + index * stride;
      TypedValue element = elements.element(output.node, at);
      Value value = convert(b, element, *element.dtype).value;
      StoreOp::create(b, value, buffer, indices.emit(offset));
    }
  }

  const RegionGraph &region;
  const Specialization &specialization;
  Builder b;
  IndexEmitter indices;
  Block *body;
  RegionBindings bindings;
  SmallVector<std::pair<Value, Indices>, 2> outputs;
};

} // namespace

OwningOpRef<ModuleOp> importRegion(MLIRContext *context, const RegionGraph &region,
                                   const Specialization &specialization) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(context));
  KernelImporter(*module, region, specialization).run();
  return module;
}

} // namespace fly
