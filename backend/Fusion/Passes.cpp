#include "Fusion/Passes.h"

#include "Dialect/Fly.h"
#include "Driver/Pass.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"

namespace fly::graph {
namespace {

struct Step {
  StringLiteral name, summary;
  LogicalResult (*run)(FuncOp);
  /// Whether it also runs on the functions that calls name.
  bool entersCallees = false;
};

constexpr Step kSteps[] = {
    {"graph-refuse-unsupported", "Make opaque what no kernel can compute", refuseUnsupported, true},
    {"graph-open-calls", "Replace our own ops with their definitions", openCalls, true},
    {"graph-fuse-attention", "Make kernels of attention and its decodes", fuseAttention},
    {"graph-raise-products", "Turn a multiplication and a sum into a product", raiseProducts},
    {"graph-fuse-products", "Make kernels of products, decodes and epilogues", fuseProducts},
    {"graph-fuse-glue", "Make kernels of the little work between products", fuseGlue},
    {"graph-stand-aside", "Make opaque the chains that we have nothing to win on", standAside},
    {"graph-split-reductions", "Give long reductions two steps", splitReductions},
    {"graph-fuse-maps", "Make kernels of the other nodes", fuseMaps},
};

class StepPass : public GuardedPass {
public:
  explicit StepPass(const Step &step)
      : GuardedPass(TypeID::getFromOpaquePointer(&step)), step(step) {}

  StringRef getName() const override { return step.name; }
  StringRef getArgument() const override { return step.name; }
  StringRef getDescription() const override { return step.summary; }
  /// Checking an op builds its code.
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<FlyDialect, arith::ArithDialect, math::MathDialect, vector::VectorDialect>();
  }

protected:
  std::unique_ptr<Pass> clonePass() const override { return std::make_unique<StepPass>(step); }

  LogicalResult run(ModuleOp module) override {
    for (FuncOp function : llvm::to_vector(module.getOps<FuncOp>()))
      if ((function.getExamples() || step.entersCallees) && failed(step.run(function)))
        return failure();
    return success();
  }

private:
  const Step &step;
};

} // namespace

void buildFusionPipeline(OpPassManager &manager) {
  for (const Step &step : kSteps)
    manager.addPass(std::make_unique<StepPass>(step));
}

void registerFusionPasses() {
  for (const Step &step : kSteps)
    registerPass([&] { return std::make_unique<StepPass>(step); });
  PassPipelineRegistration<>("graph-fuse", "All the steps of fusion", buildFusionPipeline);
}

} // namespace fly::graph
