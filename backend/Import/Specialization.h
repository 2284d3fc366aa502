#pragma once

#include "Import/KernelInterface.h"
#include "Support/TensorView.h"

#include <set>

namespace fly {

/// What a kernel may assume about a launch, beyond its graph.
struct Specialization {
  struct Stride {
    enum class Kind : uint8_t {
      Fixed,
      /// The size of dimension `value` times that dimension's stride.
      Spans,
      /// `value` times a number that is passed at launch, after the size symbols.
      Runtime,
    };
    Kind kind;
    int64_t value;
    auto operator<=>(const Stride &) const = default;
  };

  /// A size in `KernelInterface::shapes` that is 0 or 1, which the importer must see: the tensor is
  /// empty, or may be broadcast. Many values of its symbols may make it so, as in `n / 128`.
  struct TinySize {
    size_t shape, dim;
    int64_t value;
    auto operator<=>(const TinySize &) const = default;
  };

  /// The value of each size symbol, or none if it is passed at launch.
  std::vector<std::optional<int64_t>> symbols;
  std::vector<TinySize> tinySizes;
  /// By input.
  std::vector<std::vector<Stride>> strides;
  std::vector<unsigned> alignments;
  /// Whether indices need 64 bits.
  bool wide = false;
  /// Whether the kernel serves all layouts, slowly.
  bool general = false;
  /// A product's activations for each weight, or attention's groups, rounded up to a power of two.
  int64_t batch = 0;

  auto operator<=>(const Specialization &) const = default;
};

/// Chooses how much of each launch to build into its kernel.
///
/// A symbol that is only ever an outermost size stays a symbol. The others are packing periods, row
/// lengths and table sizes, which fast code must know, so they and the strides are built in. If
/// they keep changing, as a sequence length does, one general kernel serves all further values.
/// The batch of a product is never built in, nor the gap between its aligned rows, nor the
/// groups and keys of attention.
class Specializer {
public:
  explicit Specializer(const KernelInterface &kernel);

  /// Throws if the inputs are not what the kernel takes.
  Specialization specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes);
  /// The same, whatever launches came before.
  Specialization specialize(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes,
                            bool general) const;

private:
  void checkInputs(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes) const;
  Specialization describe(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes, bool general) const;

  const KernelInterface &kernel;
  /// By symbol: the largest value that is worth building in.
  std::vector<int64_t> worthFixingUpTo;
  std::set<Specialization> layoutsSeen;
};

/// The largest batch that has a kernel of its own, and the elements from which a kernel is `wide`.
constexpr int64_t kLargestBatch = 1 << 20, kNarrowLimit = int64_t(1) << 31;

/// The class of a batch: the power of two that it is rounded up to.
int64_t typicalBatch(const SizeFormula &batch, ArrayRef<int64_t> sizes);

SmallVector<int64_t> evaluateShape(ArrayRef<SizeFormula> shape, ArrayRef<int64_t> sizes);

} // namespace fly
