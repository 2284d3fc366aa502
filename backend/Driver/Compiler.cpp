#include "Driver/Compiler.h"

#include "Driver/Compilation.h"
#include "Driver/Targets.h"
#include "Import/Importer.h"
#include "Runtime/DiskCache.h"
#include "Support/Digest.h"
#include "Support/Log.h"
#include "Target/Codegen.h"

#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/Transforms/Utils/Cloning.h"

namespace fly {
namespace {

KernelOp kernelOf(ModuleOp module) { return cast<KernelOp>(module.getBody()->front()); }

/// A name that says something in a profile: the dtypes that go in and come out.
std::string nameOf(const RegionGraph &region, StringRef text) {
  std::string name = "fly_";
  if (!region.inputs.empty())
    name += (region.nodes[region.inputs.front()].dtype->name + "_to_").str();
  return (name + region.nodes[region.outputs.front().node].dtype->name + "_" +
          digest(text).substr(0, 8))
      .str();
}

/// LLVM's default is to end the process at an error.
void collectErrors(const llvm::DiagnosticInfo *diagnostic, void *errors) {
  if (diagnostic->getSeverity() != llvm::DS_Error)
    return;
  llvm::raw_string_ostream stream(*static_cast<std::string *>(errors));
  llvm::DiagnosticPrinterRawOStream printer(stream);
  diagnostic->print(printer);
}

void generateCode(ModuleOp module, const Target &target, KernelBinary &binary, Listings *listings) {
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

  if (listings || loggingEnabled()) {
    std::string text;
    llvm::raw_string_ostream(text) << *code;
    log("LLVM IR:\n" + text);
    if (listings)
      *listings = {text, target.emitAssembly(*llvm::CloneModule(*code), *targetMachine)};
  }
  binary.code = target.emitBinary(*code, *targetMachine);
  if (!errors.empty())
    fail("LLVM could not compile {0}: {1}", binary.name, errors);
}

KernelBinary compile(StringRef text, const Target &target, Listings *listings) {
  Compilation compilation;
  OwningOpRef<ModuleOp> module = compilation.parse(text);
  ArrayRef<Stage> stages = targetStages();
  compilation.run(*module, stages.take_front(), target);
  KernelOp kernel = kernelOf(*module);
  KernelBinary binary = {.name = kernel.getSymName().str(),
                         .code = "",
                         .work =
                             SizeFormula::fromAffine(kernel.getWorkAttr().getValue().getResult(0)),
                         .itemSize = kernel.getItemSizeAttr().getInt(),
                         .blockThreads = static_cast<int64_t>(kernel.getThreads().value_or(0))};
  kernel.walk([&](SharedOp shared) { binary.sharedBytes += shared.getBytesAttr().getInt(); });
  auto turnSize = static_cast<int64_t>(kernel.getTurnSize().value_or(0));
  compilation.run(*module, stages.drop_front(), target);
  generateCode(*module, target, binary, listings);
  if (listings)
    listings->turnSize = turnSize;
  return binary;
}

} // namespace

void checkRegion(const RegionGraph &region, const Specialization &specialization) {
  runExclusively([&] {
    Compilation compilation;
    importRegion(&compilation.context, region, specialization);
  });
}

std::string importKernel(const RegionGraph &region, const Specialization &specialization) {
  std::string text;
  runExclusively([&] {
    Compilation compilation;
    OwningOpRef<ModuleOp> module = importRegion(&compilation.context, region, specialization);
    compilation.verify(*module, "import");
    compilation.run(*module, algorithmStages(), *createTarget("cpu"));
    kernelOf(*module).setSymName(nameOf(region, print(*module)));
    text = print(*module);
  });
  return text;
}

Signature readSignature(StringRef kernel) {
  Signature signature;
  runExclusively([&] {
    Compilation compilation;
    signature = Signature::of(kernelOf(*compilation.parse(kernel)));
  });
  return signature;
}

std::string withAlignments(StringRef kernel, ArrayRef<unsigned> alignments) {
  std::string text;
  runExclusively([&] {
    Compilation compilation;
    OwningOpRef<ModuleOp> module = compilation.parse(kernel);
    for (auto [argument, alignment] :
         llvm::zip(kernelOf(*module).getBody()->getArguments(), alignments)) {
      auto type = cast<BufferType>(argument.getType());
      argument.setType(BufferType::get(type.getContext(), type.getStorage(), type.getSizes(),
                                       type.getStrides(), alignment));
    }
    text = print(*module);
  });
  return text;
}

KernelBinary compileKernel(StringRef kernel, StringRef chip, Listings *listings) {
  KernelBinary binary;
  runExclusively([&] { binary = compile(kernel, *createTarget(chip), listings); });
  return binary;
}

const LoadedKernel &loadKernel(StringRef kernel, Device &device, StringRef chip) {
  static auto &loaded = *new std::map<std::pair<Device *, std::string>, LoadedKernel>;
  const LoadedKernel *result = nullptr;
  runExclusively([&] {
    std::unique_ptr<Target> target = createTarget(chip);
    std::pair key(&device, cacheKey(kernel, target->identity));
    if (!loaded.contains(key)) {
      std::optional<KernelBinary> binary = readCache(key.second);
      if (binary) {
        log("read " + binary->name + " from the cache");
      } else {
        binary = compile(kernel, *target, nullptr);
        log("compiled " + binary->name + " for " + chip);
        writeCache(key.second, *binary);
      }
      loaded.emplace(key, LoadedKernel{binary->work, device.load(*binary)});
    }
    result = &loaded.at(key);
  });
  return *result;
}

} // namespace fly
