#include "Import/ImportPass.h"

#include "Driver/Pass.h"
#include "Import/Importer.h"

#include "mlir/Pass/PassRegistry.h"

#include <deque>

namespace fly {
namespace {

constexpr int64_t kExampleSize = 16;

Specialization forRowMajorInputs(const KernelInterface &kernel) {
  std::vector<int64_t> sizes(kernel.symbolCount, kExampleSize);
  std::deque<SmallVector<int64_t>> layouts;
  SmallVector<TensorView> inputs;
  for (const KernelInterface::Input &input : kernel.inputs) {
    auto &shape = layouts.emplace_back(evaluateShape(input.shape, sizes));
    auto &strides = layouts.emplace_back(shape.size());
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t(1),
                        std::multiplies());
    inputs.push_back({nullptr, input.dtype, shape, strides});
  }
  return Specializer(kernel).specialize(inputs, sizes);
}

struct ImportPass : PassWrapper<ImportPass, GuardedPass> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ImportPass)

  StringRef getArgument() const override { return "graph-import"; }
  StringRef getDescription() const override { return "Turn graph kernels into fly kernels"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<FlyDialect, arith::ArithDialect, math::MathDialect, vector::VectorDialect>();
  }

  LogicalResult run(ModuleOp module) override {
    for (graph::KernelOp kernel : llvm::to_vector(module.getOps<graph::KernelOp>())) {
      OwningOpRef<ModuleOp> imported =
          importKernel(kernel, forRowMajorInputs(KernelInterface(kernel)));
      auto result = cast<KernelOp>(imported->getBody()->front());
      result.setSymName(kernel.getSymName());
      result->moveBefore(kernel);
      kernel.erase();
    }
    // Nothing is left for their launches to name.
    for (graph::FuncOp function : llvm::to_vector(module.getOps<graph::FuncOp>()))
      function.erase();
    return success();
  }
};

} // namespace

void registerImportPass() { PassRegistration<ImportPass>(); }

} // namespace fly
