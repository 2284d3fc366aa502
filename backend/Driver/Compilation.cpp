#include "Driver/Compilation.h"

#include "Support/Error.h"
#include "Support/Log.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassInstrumentation.h"

namespace fly {
namespace {

bool isIdentifier(StringRef name) {
  return !name.empty() && llvm::isAlpha(name.front()) &&
         llvm::all_of(name, [](char each) { return llvm::isAlnum(each) || each == '_'; });
}

void logAfter(StringRef step, Operation *module) {
  if (!loggingEnabled())
    return;
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream, OpPrintingFlags().useLocalScope().enableDebugInfo());
  log("after " + step + ":\n" + text);
}

struct PassLog : PassInstrumentation {
  void runAfterPass(Pass *pass, Operation *module) override { logAfter(pass->getName(), module); }
  void runAfterPassFailed(Pass *pass, Operation *module) override {
    runAfterPass(pass, module);
    module->emitError() << "in " << pass->getName();
  }
};

} // namespace

Compilation::Compilation() : context(MLIRContext::Threading::DISABLED) {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
    // Text that is parsed has no file, and a user's line has no column.
    auto place = dyn_cast<FileLineColLoc>(diagnostic.getLocation());
    if (place && place.getColumn() == 0)
      diagnostics +=
          llvm::formatv("{0}, line {1}: ", place.getFilename().getValue(), place.getLine());
    else if (place)
      diagnostics += llvm::formatv("line {0}, column {1}: ", place.getLine(), place.getColumn());
    diagnostics += diagnostic.str() + "\n";
  });
}

OwningOpRef<ModuleOp> Compilation::parse(StringRef text) {
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(text, &context);
  if (!module)
    fail("malformed kernel: {0}", StringRef(diagnostics).trim());
  Block &body = *module->getBody();
  auto kernel = llvm::hasSingleElement(body) ? dyn_cast<KernelOp>(body.front()) : KernelOp();
  if (!kernel)
    fail("malformed kernel: expected exactly one fly.kernel");
  if (!isIdentifier(kernel.getSymName()))
    fail("malformed kernel: its name must be a letter and then letters, digits or '_'");
  if (failed(checkAlgorithm(kernel)))
    fail("malformed kernel: {0}", StringRef(diagnostics).trim());
  return module;
}

void Compilation::verify(ModuleOp module, StringRef after) {
  logAfter(after, module);
  if (failed(mlir::verify(module)))
    fail("invalid IR after {0}: {1}", after, diagnostics);
}

void Compilation::run(ModuleOp module, function_ref<void(OpPassManager &)> build) {
  auto passes = PassManager::on<ModuleOp>(&context);
  passes.addInstrumentation(std::make_unique<PassLog>());
  build(passes);
  if (failed(passes.run(module)))
    fail("{0}", StringRef(diagnostics).trim());
}

KernelOp kernelOf(ModuleOp module) { return cast<KernelOp>(module.getBody()->front()); }

std::string print(ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  for (Operation &op : *module.getBody()) {
    op.print(stream, OpPrintingFlags().useLocalScope().assumeVerified());
    stream << '\n';
  }
  return text;
}

} // namespace fly
