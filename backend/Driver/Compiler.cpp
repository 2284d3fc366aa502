#include "Driver/Compiler.h"

#include "Driver/Compilation.h"
#include "Driver/Targets.h"
#include "Driver/Threads.h"
#include "Runtime/DiskCache.h"
#include "Support/BuildId.h"
#include "Support/Digest.h"
#include "Support/Linker.h"
#include "Support/Log.h"
#include "Support/SizeFormula.h"
#include "Target/Codegen.h"

#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/Transforms/Utils/Cloning.h"

namespace fly {
namespace {

using runtime::KernelBinary, runtime::Listing;

static_assert(int(Fault::IndexOutOfRange) == int(runtime::HostFault::IndexOutOfRange) &&
              int(Fault::DivisionByZero) == int(runtime::HostFault::DivisionByZero));

auto &compiled = runtime::lasting<runtime::OnceMap<std::string, KernelBinary>>();

/// LLVM's default is to end the process at an error.
void collectErrors(const llvm::DiagnosticInfo *diagnostic, void *errors) {
  if (diagnostic->getSeverity() != llvm::DS_Error)
    return;
  llvm::raw_string_ostream stream(*static_cast<std::string *>(errors));
  llvm::DiagnosticPrinterRawOStream printer(stream);
  diagnostic->print(printer);
}

void generateCode(ModuleOp module, const Target &target, KernelBinary &binary, Listing *listing) {
  std::string errors;
  llvm::LLVMContext context;
  context.setDiagnosticHandlerCallBack(collectErrors, &errors);
  std::unique_ptr<llvm::Module> code = translateModuleToLLVMIR(module, context);
  if (!code)
    fail("{0} could not be translated to LLVM IR", binary.name);
  std::unique_ptr<llvm::TargetMachine> targetMachine = target.createTargetMachine();
  code->setTargetTriple(targetMachine->getTargetTriple());
  code->setDataLayout(targetMachine->createDataLayout());
  llvm::Function &entry = *code->getFunction(binary.name);
  entry.addFnAttr("target-cpu", targetMachine->getTargetCPU());
  entry.addFnAttr("target-features", targetMachine->getTargetFeatureString());
  runPasses(*code, *targetMachine, target.prepare(entry, binary.blockThreads));

  if (listing || loggingEnabled()) {
    std::string text;
    llvm::raw_string_ostream(text) << *code;
    log("LLVM IR:\n" + text);
    if (listing) {
      listing->llvm = text;
      listing->assembly = target.emitAssembly(*llvm::CloneModule(*code), *targetMachine);
    }
  }
  binary.code = target.emitBinary(*code, *targetMachine);
  if (!errors.empty())
    fail("LLVM could not compile {0}: {1}", binary.name, errors);
  if (!target.machine.isGpu())
    binary.code = linkSharedObject(binary.code);
}

std::string keyOf(StringRef kernel, const Target &target) {
  return digest((buildId() + "\n" + target.identity + "\n" + kernel).str());
}

KernelBinary compile(const KernelText &text, const Target &target, StringRef chip, Listing *listing,
                     std::optional<int64_t> variant = {}) {
  Compilation compilation;
  OwningOpRef<ModuleOp> module = compilation.parse(text.located);
  if (variant)
    module->walk([&](ContractOp it) { it.setVariant(*variant == 0 ? std::nullopt : variant); });
  compilation.run(*module, [&](OpPassManager &passes) { buildTilePipeline(passes, chip); });
  KernelOp kernel = kernelOf(*module);
  KernelBinary binary = {.key = keyOf(text.plain, target),
                         .name = kernel.getSymName().str(),
                         .code = "",
                         .work = formulaOfAffine(kernel.getWorkAttr().getValue().getResult(0)),
                         .itemSize = kernel.getItemSizeAttr().getInt(),
                         .blockThreads = static_cast<int64_t>(kernel.getThreads().value_or(0))};
  kernel.walk([&](SharedOp shared) { binary.sharedBytes += shared.getBytesAttr().getInt(); });
  auto turnSize = static_cast<int64_t>(kernel.getTurnSize().value_or(0));
  compilation.run(*module, [&](OpPassManager &passes) { buildTargetPipeline(passes, chip); });
  generateCode(*module, target, binary, listing);
  if (listing && target.machine.isGpu()) {
    listing->turnSize = turnSize;
    listing->laneRegisters = target.machine.laneRegisters();
    listing->mostWaves = target.machine.wavesInSimd;
  }
  return binary;
}

/// The disk only ever saves time: a bad entry is a miss, and a failed write is ignored.
KernelBinary readOrCompile(const KernelText &text, const Target &target, StringRef chip) {
  std::string key = keyOf(text.plain, target);
  try {
    if (std::optional<KernelBinary> binary = runtime::readCache(key)) {
      log("read " + binary->name + " from the cache");
      return *binary;
    }
  } catch (const std::runtime_error &error) {
    log("ignoring the cache's entry " + key + ": " + error.what());
  }
  KernelBinary binary = compile(text, target, chip, nullptr);
  log("compiled " + binary.name + " for " + chip);
  try {
    runtime::writeCache(describeChip(chip), binary);
  } catch (const std::runtime_error &error) {
    log(error.what());
  }
  return binary;
}

} // namespace

std::vector<KernelBinary> compileKernels(ArrayRef<KernelText> kernels, StringRef chip) {
  std::vector<KernelBinary> binaries(kernels.size());
  onCompilerThreads(kernels.size(), [&](size_t position) {
    std::unique_ptr<Target> target = createTarget(chip);
    const KernelText &text = kernels[position];
    binaries[position] = compiled.get(keyOf(text.plain, *target),
                                      [&] { return readOrCompile(text, *target, chip); });
  });
  return binaries;
}

void keepVariant(StringRef kernel, StringRef chip, int64_t variant) {
  KernelText text = {kernel.str(), kernel.str()};
  onCompilerThread([&] {
    runtime::writeCache(describeChip(chip),
                        compile(text, *createTarget(chip), chip, nullptr, variant));
  });
}

Listing listKernel(StringRef kernel, StringRef chip) {
  Listing listing;
  KernelText text = {kernel.str(), kernel.str()};
  onCompilerThread([&] { listing.binary = compile(text, *createTarget(chip), chip, &listing); });
  return listing;
}

} // namespace fly
