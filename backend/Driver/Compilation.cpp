#include "Driver/Compilation.h"

#include "Support/Error.h"
#include "Support/ForkSafeMutex.h"
#include "Support/Log.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"

#include <cfenv>

namespace fly {
namespace {

constexpr size_t kStackBytes = size_t(256) << 20;

bool isIdentifier(StringRef name) {
  return !name.empty() && llvm::isAlpha(name.front()) &&
         llvm::all_of(name, [](char each) { return llvm::isAlnum(each) || each == '_'; });
}

} // namespace

void runExclusively(function_ref<void()> work) {
  std::scoped_lock lock(forkSafeMutex<Compilation>());
  struct Job {
    function_ref<void()> work;
    std::exception_ptr thrown;
  } job = {work, nullptr};
  auto start = [](void *argument) -> void * {
    // The caller may flush subnormals, which would change the tables that are worked out here.
    std::fesetenv(FE_DFL_ENV);
    try {
      static_cast<Job *>(argument)->work();
    } catch (...) {
      static_cast<Job *>(argument)->thrown = std::current_exception();
    }
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_t thread = {};
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  int status = pthread_create(&thread, &attributes, start, &job);
  pthread_attr_destroy(&attributes);
  if (status != 0)
    fail("cannot start the compiler's thread: {0}", std::strerror(status));
  pthread_join(thread, nullptr);
  if (job.thrown)
    std::rethrow_exception(job.thrown);
}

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
