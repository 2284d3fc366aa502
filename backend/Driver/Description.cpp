#include "Driver/Description.h"

#include "Support/Digest.h"
#include "Support/Error.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/Base64.h"

namespace fly {
namespace {

std::string digestOf(StringRef text) {
  std::string plain;
  for (StringRef line : llvm::split(text, '\n')) {
    if (line.starts_with("#loc"))
      continue;
    while (!line.empty()) {
      auto [before, location] = line.split(" loc(");
      plain += before;
      line = location.split(')').second;
    }
  }
  return digest(plain);
}

} // namespace

OwningOpRef<ModuleOp> parseGraph(MLIRContext &context, StringRef text) {
  context.loadDialect<graph::GraphDialect>();
  std::string errors;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    errors += llvm::formatv("\n{0}: {1}", diagnostic.getLocation(), diagnostic.str());
  });
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(text, &context);
  if (!module)
    fail("malformed graph:{0}", errors);
  return module;
}

void reorderTensors(graph::KernelOp kernel, ArrayRef<int64_t> order) {
  SmallVector<Value> old(kernel.getTensors());
  if (!std::ranges::is_permutation(order, llvm::to_vector(llvm::seq(std::ssize(old)))))
    fail("an order must name each of the kernel's {0} tensors once", old.size());
  SmallVector<int64_t> hostScalars;
  for (auto [position, source] : llvm::enumerate(order))
    if (kernel.isHostScalar(old[source]))
      hostScalars.push_back(static_cast<int64_t>(position));
  for (auto [position, source] : llvm::enumerate(order))
    old[source].replaceAllUsesWith(
        kernel.getBody()->insertArgument(position, old[source].getType(), old[source].getLoc()));
  kernel.getBody()->eraseArguments(old.size(), old.size());
  kernel.setHostScalars(hostScalars);
}

std::string printWithLocations(Operation *op) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, OpPrintingFlags().enableDebugInfo().assumeVerified());
  return text;
}

std::string describe(graph::KernelOp kernel) {
  kernel.setSymName("kernel");
  std::string text = printWithLocations(kernel);
  return digestOf(text) + llvm::encodeBase64(text);
}

OwningOpRef<graph::KernelOp> parseDescription(MLIRContext &context, StringRef description) {
  std::vector<char> bytes;
  bool isBase64 = !llvm::errorToBool(llvm::decodeBase64(description.substr(kDigestLength), bytes));
  std::string text(bytes.begin(), bytes.end());
  if (!isBase64 || !description.starts_with(digestOf(text)))
    fail("a kernel's description is damaged; delete Inductor's cache");
  OwningOpRef<ModuleOp> module = parseGraph(context, text);
  auto kernels = module->getOps<graph::KernelOp>();
  if (!llvm::hasSingleElement(kernels))
    fail("a description must hold exactly one graph.kernel");
  graph::KernelOp kernel = *kernels.begin();
  kernel->remove();
  return kernel;
}

} // namespace fly
