#include "Target/Codegen.h"

#include "Support/Error.h"
#include "Target/Target.h"

#include "llvm/CodeGen/MachineModuleInfo.h"
#include "llvm/CodeGen/TargetPassConfig.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"

namespace fly {

std::unique_ptr<llvm::TargetMachine> createTargetMachine(StringRef triple, StringRef chip,
                                                         StringRef features) {
  std::string error;
  const llvm::Target *target = llvm::TargetRegistry::lookupTarget(llvm::Triple(triple), error);
  if (!target)
    fail("this build cannot compile for {0}: {1}", chip, error);
  llvm::TargetOptions options;
  // A fused multiply-add would skip a rounding that eager makes.
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  options.MCOptions.AsmVerbose = true;
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      llvm::Triple(triple), chip, features, options, llvm::Reloc::PIC_));
}

void runPasses(llvm::Module &module, llvm::TargetMachine &targetMachine, StringRef pipeline) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager callGraph;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&targetMachine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  llvm::ModulePassManager passes;
  if (llvm::Error error = builder.parsePassPipeline(passes, pipeline))
    fail("bad LLVM pipeline: {0}", llvm::toString(std::move(error)));
  passes.run(module, modules);
}

std::string emitCode(llvm::Module &module, llvm::TargetMachine &targetMachine,
                     llvm::CodeGenFileType fileType, std::unique_ptr<llvm::Pass> afterSelection) {
  SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  // The pass manager owns what it is given.
  auto *machineCode = new llvm::MachineModuleInfoWrapperPass(&targetMachine);
  llvm::TargetPassConfig *config = targetMachine.createPassConfig(passes);
  config->setDisableVerify(true);
  passes.add(config);
  passes.add(machineCode);
  bool cannotSelect = config->addISelPasses();
  if (afterSelection)
    passes.add(afterSelection.release());
  config->addMachinePasses();
  config->setInitialized();
  if (cannotSelect || targetMachine.addAsmPrinter(passes, stream, nullptr, fileType,
                                                  machineCode->getMMI().getContext()))
    fail("LLVM cannot emit code for {0}", targetMachine.getTargetCPU());
  passes.run(module);
  return std::string(code);
}

std::string Target::emitAssembly(llvm::Module &module, llvm::TargetMachine &targetMachine) const {
  return emitCode(module, targetMachine, llvm::CodeGenFileType::AssemblyFile);
}

std::string Target::emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const {
  return emitCode(module, targetMachine, llvm::CodeGenFileType::ObjectFile);
}

} // namespace fly
