#include "Driver/Stages.h"

#include "Driver/Pass.h"
#include "Driver/Targets.h"
#include "Schedule/Schedule.h"
#include "Target/Lowering.h"
#include "Transforms/Transforms.h"

#include "mlir/Dialect/UB/IR/UBOps.h"

namespace fly {
namespace {

constexpr StringLiteral kChipHelp = "The chip to compile for";

/// What a pass is called, and what it does to each kernel.
template <typename... Context>
struct Stage {
  StringLiteral name, summary;
  void (*transform)(KernelOp, const Context &...);
  bool takesScheduled = false;
};

template <typename... Context>
class StagePass : public GuardedPass {
public:
  explicit StagePass(const Stage<Context...> &stage)
      : GuardedPass(TypeID::getFromOpaquePointer(&stage)), stage(stage) {}

  StringRef getName() const override { return stage.name; }
  StringRef getArgument() const override { return stage.name; }
  StringRef getDescription() const override { return stage.summary; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registerDialects(registry);
  }

protected:
  LogicalResult transformKernels(ModuleOp module, const Context &...context) const {
    for (KernelOp kernel : llvm::to_vector(module.getOps<KernelOp>())) {
      if (kernel.isScheduled() != stage.takesScheduled)
        return kernel.emitOpError(stage.takesScheduled ? "must be scheduled first"
                                                       : "is scheduled already");
      if (!stage.takesScheduled && failed(checkAlgorithm(kernel)))
        return failure();
      stage.transform(kernel, context...);
    }
    return success();
  }

  const Stage<Context...> &stage;
};

/// Asks nothing of the chip.
class KernelPass : public StagePass<> {
public:
  using StagePass::StagePass;

protected:
  LogicalResult run(ModuleOp module) override { return transformKernels(module); }
  std::unique_ptr<Pass> clonePass() const override { return std::make_unique<KernelPass>(stage); }
};

class ChipPass : public StagePass<Target> {
public:
  ChipPass(const Stage<Target> &stage, StringRef name) : StagePass(stage) { chip = name.str(); }

  void getDependentDialects(DialectRegistry &registry) const override {
    StagePass::getDependentDialects(registry);
    // Loading a dialect costs time, so a compile loads those of one family of chips only.
    try {
      createTarget(chip)->registerDialects(registry);
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): `run` reports an unknown chip.
    }
  }

protected:
  LogicalResult run(ModuleOp module) override {
    return transformKernels(module, *createTarget(chip));
  }
  std::unique_ptr<Pass> clonePass() const override {
    return std::make_unique<ChipPass>(stage, chip);
  }

private:
  Option<std::string> chip{*this, "chip", llvm::cl::desc(kChipHelp)};
};

class ToLLVMPass : public PassWrapper<ToLLVMPass, GuardedPass> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ToLLVMPass)

  StringRef getName() const override { return getArgument(); }
  StringRef getArgument() const override { return "fly-to-llvm"; }
  StringRef getDescription() const override { return "Convert to the LLVM dialect"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registerLLVMDialects(registry);
  }

protected:
  LogicalResult run(ModuleOp module) override { return convertToLLVM(module); }
};

template <void (*Transform)(KernelOp, const Machine &)>
void forMachine(KernelOp kernel, const Target &target) {
  Transform(kernel, target.machine);
}

constexpr Stage<> kKernelStages[] = {
    {"fly-simplify", "Drop what known bits and ranges make needless", simplifyByFacts},
    {"fly-merge-selects", "Move positional selects towards the loads", mergeSelects},
    {"fly-share-statistics", "Find a quantiser's scale once for each column", shareStatistics},
};

constexpr Stage<Target> kTileStages[] = {
    {"fly-schedule", "Tile, vectorise and tabulate", forMachine<scheduleKernel>},
    {"fly-merge-loads", "Cover bit fields with wide reads", forMachine<mergeLoads>, true},
    {"fly-decode-idioms", "Replace constant tables with arithmetic", forMachine<applyDecodeIdioms>,
     true},
    {"fly-prefetch", "Read a turn of a loop ahead", forMachine<prefetchReads>, true},
    {"fly-overlap-launches", "Start before the last kernel has ended", forMachine<overlapLaunches>,
     true},
};

constexpr Stage<Target> kLower = {"fly-lower", "Replace fly ops with the chip's instructions",
                                  lowerKernel, true};

struct ChipOptions : PassPipelineOptions<ChipOptions> {
  Option<std::string> chip{*this, "chip", llvm::cl::desc(kChipHelp)};
};

void registerChipPipeline(StringRef name, StringRef summary, const std::string &defaultChip,
                          void (*build)(OpPassManager &, StringRef)) {
  PassPipelineRegistration<ChipOptions>(
      name, summary, [build, &defaultChip](OpPassManager &passes, const ChipOptions &options) {
        build(passes, options.chip.empty() ? defaultChip : options.chip.getValue());
      });
}

} // namespace

void buildKernelPipeline(OpPassManager &passes) {
  for (const Stage<> &stage : kKernelStages)
    passes.addPass(std::make_unique<KernelPass>(stage));
}

void buildTilePipeline(OpPassManager &passes, StringRef chip) {
  for (const Stage<Target> &stage : kTileStages)
    passes.addPass(std::make_unique<ChipPass>(stage, chip));
}

void buildTargetPipeline(OpPassManager &passes, StringRef chip) {
  passes.addPass(std::make_unique<ChipPass>(kLower, chip));
  passes.addPass(std::make_unique<ToLLVMPass>());
}

void registerDialects(DialectRegistry &registry) {
  registry.insert<FlyDialect, arith::ArithDialect, math::MathDialect, scf::SCFDialect,
                  ub::UBDialect, vector::VectorDialect>();
}

void registerPasses(const std::string &defaultChip) {
  for (const Stage<> &stage : kKernelStages)
    registerPass([&] { return std::make_unique<KernelPass>(stage); });
  for (const Stage<Target> &stage : kTileStages)
    registerPass([&] { return std::make_unique<ChipPass>(stage, defaultChip); });
  registerPass([&] { return std::make_unique<ChipPass>(kLower, defaultChip); });
  PassRegistration<ToLLVMPass>();

  PassPipelineRegistration<>("fly-kernel-pipeline", "Simplify a kernel", buildKernelPipeline);
  registerChipPipeline("fly-tile-pipeline", "Schedule a kernel", defaultChip, buildTilePipeline);
  registerChipPipeline("fly-target-pipeline", "Lower a scheduled kernel", defaultChip,
                       buildTargetPipeline);
}

} // namespace fly
