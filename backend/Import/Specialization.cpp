#include "Import/Specialization.h"

namespace fly {
namespace {

using Stride = Specialization::Stride;

/// A product meets a layout for each shape of layer in a model.
constexpr size_t kMaxLayouts = 4, kMaxProductLayouts = 16;
constexpr int64_t kSmallTable = 256;

void forEachSymbol(const SizeFormula &formula, function_ref<void(int64_t)> visit) {
  formula.walk([&](const SizeFormula &part) {
    if (part.kind == SizeFormula::Kind::Symbol)
      visit(part.value);
  });
}

Stride classifyStride(const TensorView &tensor, size_t dim, bool general) {
  int64_t stride = tensor.strides[dim];
  if (tensor.sizes[dim] == 1 || tensor.isEmpty())
    return {Stride::Kind::Fixed, 0};
  if (stride <= 1)
    return {Stride::Kind::Fixed, stride};
  for (size_t inner = tensor.sizes.size(); inner-- > 0;)
    if (tensor.sizes[inner] > 1 && tensor.sizes[inner] * tensor.strides[inner] == stride)
      return {Stride::Kind::Spans, static_cast<int64_t>(inner)};
  return general ? Stride{Stride::Kind::Runtime, 0} : Stride{Stride::Kind::Fixed, stride};
}

} // namespace

SmallVector<int64_t> evaluateShape(ArrayRef<SizeFormula> shape, ArrayRef<int64_t> sizes) {
  return llvm::map_to_vector(shape, [&](const SizeFormula &size) { return size.evaluate(sizes); });
}

std::pair<const SizeFormula &, const SizeFormula &> batchAndRows(const RegionNode &product) {
  ArrayRef<SizeFormula> matrix = ArrayRef(product.shape).take_back(2);
  int64_t side = ProductOptions(product).weight;
  return {matrix[1 - side], matrix[side]};
}

Specializer::Specializer(const RegionGraph &region)
    : region(region), worthFixingUpTo(region.symbolCount), mustFix(region.symbolCount) {
  auto worthFixing = [&](const SizeFormula &size, int64_t upTo) {
    forEachSymbol(size, [&](int64_t symbol) {
      worthFixingUpTo.at(symbol) = std::max(worthFixingUpTo.at(symbol), upTo);
    });
  };
  for (const RegionNode &node : region.nodes) {
    if (!llvm::is_contained(distinctShapes, node.shape))
      distinctShapes.push_back(node.shape);
    auto isUnit = [](const SizeFormula &size) { return size == SizeFormula::constant(1); };
    ArrayRef<SizeFormula> inner = ArrayRef(node.shape).drop_while(isUnit);
    for (const SizeFormula &size : inner.drop_front(inner.empty() ? 0 : 1))
      worthFixing(size, std::numeric_limits<int64_t>::max());
    if (node.op == "index" || node.op == "gather")
      for (const SizeFormula &size : region.nodes[node.operands.front().value].shape)
        worthFixing(size, kSmallTable);
    // Index expressions have no minimum or maximum.
    for (const SizeFormula &size : llvm::concat<const SizeFormula>(node.shape, node.sizes))
      size.walk([&](const SizeFormula &part) {
        if (part.kind == SizeFormula::Kind::Min || part.kind == SizeFormula::Kind::Max)
          forEachSymbol(part, [&](int64_t symbol) { mustFix.at(symbol) = true; });
      });
  }
  if (const RegionNode *product = region.product()) {
    auto [batch, rows] = batchAndRows(*product);
    forEachSymbol(batch, [&](int64_t symbol) { worthFixingUpTo.at(symbol) = 0; });
    for (const SizeFormula &size : {rows, region.nodes[product->operands[0].value].shape.back()})
      worthFixing(size, std::numeric_limits<int64_t>::max());
  }
}

void Specializer::checkInputs(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) const {
  if (inputs.size() != region.inputs.size())
    fail("the kernel takes {0} tensors, but got {1}", region.inputs.size(), inputs.size());
  for (auto [position, input] : llvm::enumerate(inputs)) {
    const RegionNode &node = region.nodes[region.inputs[position]];
    SmallVector<int64_t> expected = evaluateShape(node.shape, sizes);
    if (input.dtype != node.dtype || input.sizes != ArrayRef(expected))
      fail("input {0} should be {1}{2}, but is {3}{4}", position, node.dtype->name,
           formatShape(expected), input.dtype->name, formatShape(input.sizes));
  }
}

Specialization Specializer::describe(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes,
                                     bool general) const {
  Specialization result;
  result.general = general;
  // Kernels take every symbolic size to be positive.
  bool someEmpty = false;
  std::vector<bool> needed = mustFix;
  for (const ShapeFormula &shape : distinctShapes) {
    uint64_t count = 1;
    for (const SizeFormula &formula : shape) {
      int64_t size = formula.evaluate(sizes);
      someEmpty |= size <= 0 && !formula.isConstant();
      // A size of 1 may be broadcast, which the importer must see.
      if (size == 1)
        forEachSymbol(formula, [&](int64_t symbol) { needed.at(symbol) = true; });
      count = llvm::SaturatingMultiply<uint64_t>(count, size);
    }
    result.wide |= count >= kNarrowLimit;
  }
  for (auto [symbol, size] : llvm::enumerate(sizes)) {
    bool fixed =
        someEmpty || size <= 0 || needed[symbol] || (!general && size <= worthFixingUpTo[symbol]);
    result.symbols.push_back(fixed ? std::optional(size) : std::nullopt);
    result.wide |= size >= kNarrowLimit;
  }
  for (const TensorView &input : inputs) {
    std::vector<Stride> &strides = result.strides.emplace_back();
    for (size_t dim = 0; dim < input.sizes.size(); ++dim)
      strides.push_back(classifyStride(input, dim, general));
    result.wide |= input.span() >= kNarrowLimit;
  }
  return result;
}

Specialization Specializer::specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) {
  checkInputs(inputs, sizes);
  Specialization layout = describe(inputs, sizes, /*general=*/false);
  if (layoutsSeen.size() < (region.product() ? kMaxProductLayouts : kMaxLayouts))
    layoutsSeen.insert(layout);
  return specialize(inputs, sizes, !layoutsSeen.contains(layout));
}

Specialization Specializer::specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes,
                                       bool general) const {
  checkInputs(inputs, sizes);
  Specialization result = describe(inputs, sizes, general);
  for (auto [node, input] : llvm::zip_equal(region.inputs, inputs))
    result.alignments.push_back(region.nodes[node].op == "input" ? input.alignment() : 1);
  if (const RegionNode *product = region.product())
    result.batch = static_cast<int64_t>(llvm::PowerOf2Ceil(
        std::clamp<int64_t>(batchAndRows(*product).first.evaluate(sizes), 1, kLargestBatch)));
  return result;
}

} // namespace fly
