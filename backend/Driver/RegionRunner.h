#pragma once

#include "Driver/Compiler.h"
#include "Driver/UnfusedProduct.h"

namespace fly {

/// All that is known of a launch before its outputs exist.
struct LaunchPlan {
  SmallVector<int64_t> outputSizes;
  SmallVector<SmallVector<int64_t>, 1> outputStrides;
  /// Whether the caller is to run the region's parts instead.
  bool unfused = false;
  /// Null if so, or if the outputs are empty.
  const LoadedKernel *kernel = nullptr;
  SmallVector<int64_t> sizeArguments;
};

/// Runs one region, with a kernel for each specialisation that its launches need.
class RegionRunner {
public:
  /// A description is the digest of a region and then the region, so that the call of an op says
  /// all about its kernel, and a warm call reads only the digest. `gpuRuntime` is "cuda" or "hip".
  static RegionRunner &get(StringRef description, StringRef gpuRuntime);

  /// `numbers` are the region's size symbols and then its run-time integers.
  std::shared_ptr<const LaunchPlan> plan(ArrayRef<TensorView> inputs, ArrayRef<int64_t> numbers);

  void launch(const LaunchPlan &plan, ArrayRef<TensorView> inputs, ArrayRef<void *> outputs,
              ArrayRef<int64_t> numbers, Queue queue) const;

  bool isHostScalar(size_t input) const { return region.nodes[region.inputs[input]].op != "input"; }

  const RegionGraph region;
  /// If the region has a product: its parts, and their runners.
  std::optional<UnfusedProduct> parts;
  std::unique_ptr<RegionRunner> decode, epilogue;

private:
  RegionRunner(RegionGraph graph, StringRef gpuRuntime);

  LaunchPlan makePlan(ArrayRef<TensorView> inputs, ArrayRef<int64_t> sizes);

  std::string runtime;
  Specializer specializer;
  std::map<Specialization, const LoadedKernel *> kernels;
  /// By the bytes of everything that a plan depends on.
  llvm::StringMap<std::shared_ptr<const LaunchPlan>> plans;
};

} // namespace fly
