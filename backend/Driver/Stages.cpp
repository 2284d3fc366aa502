#include "Driver/Stages.h"

#include "Schedule/Schedule.h"
#include "Target/Lowering.h"
#include "Transforms/Transforms.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"

namespace fly {
namespace {

LogicalResult forEachKernel(ModuleOp module, bool isScheduled, function_ref<void(KernelOp)> run) {
  for (KernelOp kernel : llvm::to_vector(module.getOps<KernelOp>())) {
    if (isScheduled && !kernel.isScheduled())
      return kernel.emitOpError("must be scheduled first");
    if (!isScheduled && failed(checkAlgorithm(kernel)))
      return failure();
    run(kernel);
  }
  return success();
}

template <void (*Transform)(KernelOp)>
LogicalResult onAlgorithm(ModuleOp module, const Target & /*target*/) {
  return forEachKernel(module, /*isScheduled=*/false, Transform);
}

template <void (*Transform)(KernelOp, const Machine &), bool IsScheduled = true>
LogicalResult forMachine(ModuleOp module, const Target &target) {
  return forEachKernel(module, IsScheduled, [&](KernelOp op) { Transform(op, target.machine); });
}

LogicalResult lower(ModuleOp module, const Target &target) {
  LogicalResult result =
      forEachKernel(module, /*isScheduled=*/true, [&](KernelOp op) { lowerKernel(op, target); });
  cleanUp(module);
  return result;
}

constexpr Stage kAlgorithmStages[] = {
    {"fly-simplify", "Drop what known bits and ranges make needless", onAlgorithm<simplifyByFacts>},
    {"fly-merge-selects", "Move positional selects towards the loads", onAlgorithm<mergeSelects>},
};

constexpr Stage kTargetStages[] = {
    {"fly-schedule", "Tile, vectorise and tabulate", forMachine<scheduleKernel, false>},
    {"fly-merge-loads", "Cover bit fields with wide reads", forMachine<mergeLoads>},
    {"fly-decode-idioms", "Replace constant tables with arithmetic", forMachine<applyDecodeIdioms>},
    {"fly-prefetch", "Read a turn of a loop ahead", forMachine<prefetchReads>},
    {"fly-lower", "Replace fly ops with the chip's instructions", lower},
    {"fly-to-llvm", "Convert to the LLVM dialect",
     [](ModuleOp module, const Target &) { return convertToLLVM(module); }},
};

} // namespace

ArrayRef<Stage> algorithmStages() { return kAlgorithmStages; }

ArrayRef<Stage> targetStages() { return kTargetStages; }

void registerDialects(DialectRegistry &registry) {
  registry.insert<FlyDialect, arith::ArithDialect, cf::ControlFlowDialect, LLVM::LLVMDialect,
                  math::MathDialect, scf::SCFDialect, ub::UBDialect, vector::VectorDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
}

} // namespace fly
