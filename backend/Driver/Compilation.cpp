#include "Driver/Compilation.h"

#include "Support/Error.h"
#include "Support/Log.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"

namespace fly {
namespace {

bool isIdentifier(StringRef name) {
  return !name.empty() && llvm::isAlpha(name.front()) &&
         llvm::all_of(name, [](char each) { return llvm::isAlnum(each) || each == '_'; });
}

} // namespace

Compilation::Compilation() : context(MLIRContext::Threading::DISABLED) {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
    if (auto place = dyn_cast<FileLineColLoc>(diagnostic.getLocation()))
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
  if (loggingEnabled())
    log("after " + after + ":\n" + print(module));
  if (failed(mlir::verify(module)))
    fail("invalid IR after {0}: {1}", after, diagnostics);
}

void Compilation::run(ModuleOp module, ArrayRef<Stage> stages, const Target &target) {
  for (const Stage &stage : stages) {
    if (failed(stage.run(module, target)))
      fail("{0} failed: {1}", stage.name, diagnostics);
    verify(module, stage.name);
  }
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
