#include "Import/Specialization.h"

#include "Support/Error.h"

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

/// Whether a size is built in that is more like a length than like one of a layer's.
bool hasOddSize(const Specialization &layout) {
  return llvm::any_of(layout.symbols,
                      [](std::optional<int64_t> size) { return size > 1 && *size % 8 != 0; });
}

Stride classifyStride(const TensorView &tensor, size_t dim, bool general, bool isBatch) {
  constexpr int64_t kAligned = 16;
  int64_t stride = tensor.strides[dim];
  if (tensor.sizes[dim] == 1 || tensor.isEmpty())
    return {Stride::Kind::Fixed, 0};
  if (stride <= 1)
    return {Stride::Kind::Fixed, stride};
  for (size_t inner = tensor.sizes.size(); inner-- > 0;)
    if (tensor.sizes[inner] > 1 && tensor.sizes[inner] * tensor.strides[inner] == stride)
      return {Stride::Kind::Spans, static_cast<int64_t>(inner)};
  // The last tokens of several prompts lie a prompt's length apart.
  if (isBatch && !general && stride % kAligned == 0)
    return {Stride::Kind::Runtime, kAligned};
  return general ? Stride{Stride::Kind::Runtime, 1} : Stride{Stride::Kind::Fixed, stride};
}

} // namespace

SmallVector<int64_t> evaluateShape(ArrayRef<SizeFormula> shape, ArrayRef<int64_t> sizes) {
  return llvm::map_to_vector(shape, [&](const SizeFormula &size) { return size.evaluate(sizes); });
}

int64_t typicalBatch(const SizeFormula &batch, ArrayRef<int64_t> sizes) {
  return static_cast<int64_t>(
      llvm::PowerOf2Ceil(std::clamp<int64_t>(batch.evaluate(sizes), 1, kLargestBatch)));
}

Specializer::Specializer(const KernelInterface &kernel)
    : kernel(kernel), worthFixingUpTo(kernel.symbolCount) {
  constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
  auto worthFixing = [&](ArrayRef<SizeFormula> sizes, int64_t upTo) {
    for (const SizeFormula &size : sizes)
      forEachSymbol(size, [&](int64_t symbol) {
        worthFixingUpTo.at(symbol) = std::max(worthFixingUpTo.at(symbol), upTo);
      });
  };
  for (ArrayRef<SizeFormula> shape : kernel.shapes) {
    auto isUnit = [](const SizeFormula &size) { return size == SizeFormula::constant(1); };
    ArrayRef<SizeFormula> inner = shape.drop_while(isUnit);
    worthFixing(inner.drop_front(inner.empty() ? 0 : 1), kAny);
  }
  for (const ShapeFormula &table : kernel.tables)
    worthFixing(table, kSmallTable);
  if (const std::optional<KernelInterface::Product> &product = kernel.product) {
    forEachSymbol(product->batch, [&](int64_t symbol) { worthFixingUpTo.at(symbol) = 0; });
    worthFixing({product->rows, product->depth}, kAny);
  }
  if (kernel.attention)
    for (const SizeFormula &size : {kernel.attention->groups, kernel.attention->keys})
      forEachSymbol(size, [&](int64_t symbol) { worthFixingUpTo.at(symbol) = 0; });
}

void Specializer::checkInputs(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) const {
  if (inputs.size() != kernel.inputs.size())
    fail("the kernel takes {0} tensors, but got {1}", kernel.inputs.size(), inputs.size());
  for (auto [position, input] : llvm::enumerate(inputs)) {
    const KernelInterface::Input &wanted = kernel.inputs[position];
    SmallVector<int64_t> expected = evaluateShape(wanted.shape, sizes);
    if (input.dtype != wanted.dtype || input.sizes != ArrayRef(expected))
      fail("input {0} should be {1}{2}, but is {3}{4}", position, wanted.dtype->name,
           formatShape(expected), input.dtype->name, formatShape(input.sizes));
  }
}

Specialization Specializer::describe(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes,
                                     bool general) const {
  Specialization result;
  result.general = general;
  std::vector<bool> needed(sizes.size());
  for (auto [position, shape] : llvm::enumerate(kernel.shapes)) {
    uint64_t count = 1;
    for (auto [dim, formula] : llvm::enumerate(shape)) {
      int64_t size = formula.evaluate(sizes);
      if (size <= 1 && formula.kind == SizeFormula::Kind::Symbol)
        needed.at(formula.value) = true;
      else if (size <= 1 && !formula.isConstant())
        result.tinySizes.push_back({position, dim, size});
      count = llvm::SaturatingMultiply<uint64_t>(count, size);
    }
    result.wide |= count >= kNarrowLimit;
  }
  for (auto [symbol, size] : llvm::enumerate(sizes)) {
    // Kernels take every symbol to be positive.
    bool fixed = size <= 0 || needed[symbol] || (!general && size <= worthFixingUpTo[symbol]);
    result.symbols.push_back(fixed ? std::optional(size) : std::nullopt);
    result.wide |= size >= kNarrowLimit;
  }
  for (auto [wanted, input] : llvm::zip_equal(kernel.inputs, inputs)) {
    std::vector<Stride> &strides = result.strides.emplace_back();
    for (auto [dim, size] : llvm::enumerate(wanted.shape)) {
      bool isBatch =
          kernel.product && size.kind == SizeFormula::Kind::Symbol && !result.symbols[size.value];
      // A cache's heads lie its capacity apart.
      isBatch |= kernel.attention && dim < 2;
      strides.push_back(classifyStride(input, dim, general, isBatch));
    }
    result.wide |= input.span() >= kNarrowLimit;
  }
  return result;
}

Specialization Specializer::specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) {
  checkInputs(inputs, sizes);
  Specialization layout = describe(inputs, sizes, /*general=*/false);
  bool meetsLayers =
      kernel.product && std::cmp_less(llvm::count_if(layoutsSeen, hasOddSize), kMaxLayouts);
  if (layoutsSeen.size() < (meetsLayers ? kMaxProductLayouts : kMaxLayouts))
    layoutsSeen.insert(layout);
  return specialize(inputs, sizes, !layoutsSeen.contains(layout));
}

Specialization Specializer::specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes,
                                       bool general) const {
  checkInputs(inputs, sizes);
  Specialization result = describe(inputs, sizes, general);
  for (auto [wanted, input] : llvm::zip_equal(kernel.inputs, inputs))
    result.alignments.push_back(wanted.isHostScalar ? 1 : input.alignment());
  if (kernel.product)
    result.batch = typicalBatch(kernel.product->batch, sizes);
  if (kernel.attention)
    result.batch = typicalBatch(kernel.attention->groups, sizes);
  return result;
}

} // namespace fly
