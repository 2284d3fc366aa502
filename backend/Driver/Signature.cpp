#include "Driver/Signature.h"

#include "Support/Error.h"

namespace fly {
namespace {

/// The sizes and strides that remain when neighbouring dimensions that act as one are merged.
/// Two layouts with the same runs put the same elements in the same places.
SmallVector<std::pair<int64_t, int64_t>> runsOf(const TensorView &view) {
  SmallVector<std::pair<int64_t, int64_t>> runs;
  if (view.isEmpty())
    return {{0, 0}};
  for (auto [size, stride] : llvm::zip_equal(view.sizes, view.strides)) {
    if (size == 1)
      continue;
    if (!runs.empty() && runs.back().second == size * stride)
      runs.back() = {runs.back().first * size, stride};
    else
      runs.emplace_back(size, stride);
  }
  return runs;
}

int64_t inferSymbol(const Signature &signature, ArrayRef<TensorView> views, int64_t symbol) {
  SizeFormula wanted = {SizeFormula::Kind::Symbol, symbol, {}};
  for (auto [tensor, view] : llvm::zip_equal(signature.tensors, views)) {
    if (!view.dtype || view.sizes.size() != tensor.sizes.size())
      continue;
    for (size_t dim = 0; dim < view.sizes.size(); ++dim)
      if (tensor.sizes[dim] == wanted || tensor.strides[dim] == wanted)
        return tensor.sizes[dim] == wanted ? view.sizes[dim] : view.strides[dim];
  }
  fail("no tensor shows the size s{0}: pass all {1} sizes after the tensors", symbol,
       signature.symbolCount);
}

void checkTensor(size_t position, const TensorView &expected, const TensorView &actual) {
  if (!actual.data && !expected.isEmpty())
    fail("argument {0} is a null address", position);
  if (!actual.dtype)
    return;
  if (actual.dtype != expected.dtype)
    fail("argument {0} must be {1} ({2} storage), but is {3} ({4} storage)", position,
         expected.dtype->name, expected.dtype->spelling, actual.dtype->name,
         actual.dtype->spelling);
  if (runsOf(actual) != runsOf(expected))
    fail("argument {0} must have shape {1} and strides {2}, but has shape {3} and strides {4}",
         position, formatShape(expected.sizes), formatShape(expected.strides),
         formatShape(actual.sizes), formatShape(actual.strides));
}

} // namespace

Signature Signature::of(KernelOp kernel) {
  Signature signature = {kernel.getSymName().str(), {}, 0, 0, kernel.getWide()};
  for (Value argument : kernel.getBody()->getArguments()) {
    auto type = dyn_cast<BufferType>(argument.getType());
    if (!type) {
      ++(argument.getType().isIndex() ? signature.symbolCount : signature.integerCount);
      continue;
    }
    signature.tensors.push_back({DType::ofStorage(type.getStorage()),
                                 llvm::map_to_vector<4>(type.getSizes(), formulaOfAffine),
                                 llvm::map_to_vector<4>(type.getStrides(), formulaOfAffine),
                                 type.getAlignment(),
                                 llvm::any_of(argument.getUsers(), llvm::IsaPred<StoreOp>)});
  }
  return signature;
}

SmallVector<int64_t> Signature::bind(ArrayRef<TensorView> views, ArrayRef<int64_t> numbers) const {
  if (views.size() != tensors.size() ||
      (numbers.size() != integerCount && numbers.size() != symbolCount + integerCount))
    fail("{0} takes {1} tensors, {2} sizes and {3} integers, but got {4} arguments", name,
         tensors.size(), symbolCount, integerCount, views.size() + numbers.size());
  SmallVector<int64_t> bound;
  while (bound.size() + numbers.size() < symbolCount + integerCount)
    bound.push_back(inferSymbol(*this, views, std::ssize(bound)));
  llvm::append_range(bound, numbers);

  int64_t limit = int64_t(1) << (wide ? 62 : 31);
  for (auto [symbol, size] : llvm::enumerate(ArrayRef(bound).take_front(symbolCount)))
    if (size < 1 || size >= limit)
      fail("size s{0} is {1}, but must be from 1 to {2}", symbol, size, limit - 1);

  SmallVector<std::pair<uintptr_t, uintptr_t>> extents;
  for (auto [position, tensor, view] : llvm::enumerate(tensors, views)) {
    std::vector<int64_t> sizes = evaluate(tensor.sizes, bound);
    std::vector<int64_t> strides = evaluate(tensor.strides, bound);
    TensorView expected = {view.data, tensor.dtype, sizes, strides};
    checkTensor(position, expected, view);
    if (expected.span() >= limit)
      fail("argument {0} spans {1} elements, too many for a kernel that is not `wide`", position,
           expected.span());
    auto start = reinterpret_cast<uintptr_t>(view.data);
    extents.emplace_back(start, start + expected.span() * tensor.dtype->bytes);
    for (size_t other = 0; other < position; ++other)
      if ((tensor.written || tensors[other].written) &&
          std::max(start, extents[other].first) <
              std::min(extents.back().second, extents[other].second))
        fail("arguments {0} and {1} overlap, and one of them is written", other, position);
  }
  return bound;
}

} // namespace fly
