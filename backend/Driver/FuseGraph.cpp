#include "Driver/FuseGraph.h"

#include "Driver/Compilation.h"
#include "Driver/Description.h"
#include "Fusion/Passes.h"
#include "Import/KernelInterface.h"
#include "Support/Error.h"
#include "Support/Log.h"

#include "mlir/Pass/PassManager.h"

namespace fly {
namespace {

using Step = runtime::FusedGraph::Step;

void runFusion(ModuleOp module) {
  std::string errors;
  ScopedDiagnosticHandler handler(module.getContext(), [&](Diagnostic &diagnostic) {
    errors += diagnostic.str();
    if (auto place = dyn_cast<FileLineColLoc>(diagnostic.getLocation()))
      errors += llvm::formatv("\n  File \"{0}\", line {1}", place.getFilename().getValue(),
                              place.getLine());
  });
  auto passes = PassManager::on<ModuleOp>(module.getContext());
  // A whole model is large, and each kernel is verified when its description is read.
  passes.enableVerifier(false);
  graph::buildFusionPipeline(passes);
  if (loggingEnabled())
    log("before fusion:\n" + printWithLocations(module));
  if (failed(passes.run(module)))
    fail("{0}", errors);
  if (loggingEnabled())
    log("after fusion:\n" + printWithLocations(module));
}

class StepReader {
public:
  explicit StepReader(ModuleOp module) : kernels(module) {}

  void read(Operation *op) {
    if (auto opaque = dyn_cast<graph::OpaqueOp>(op); opaque && opaque.getReason())
      fused.reasons[idOf(op)] = *opaque.getReason();
    if (auto launch = dyn_cast<graph::LaunchOp>(op))
      add(op, launch.getInputs(), stepOf(launch));
    if (auto node = dyn_cast<graph::NodeOp>(op); node && node.getOpened())
      add(op, node.getBody()->front().getOperands(), stepOf(node));
  }

  runtime::FusedGraph fused;

private:
  static int64_t idOf(Operation *op) { return op->getAttrOfType<IntegerAttr>("id").getInt(); }

  Step stepOf(graph::LaunchOp launch) {
    auto found = kernels.lookup<graph::KernelOp>(launch.getCallee());
    kernels.remove(found);
    found->remove();
    OwningOpRef<graph::KernelOp> kernel = found;
    std::vector<int64_t> targets;
    for (auto [position, result] : llvm::enumerate(kernel->getYielded()))
      if (result.getDefiningOp<graph::PutOp>())
        targets.push_back(static_cast<int64_t>(position));
    return {.description = describe(*kernel),
            .symbols = launch.getSymbols().vec(),
            .ids = launch.getIds().vec(),
            .replaces = launch.getReplaces().vec(),
            .sources = launch.getSources().vec(),
            .targets = targets};
  }

  static Step stepOf(graph::NodeOp node) {
    if (!llvm::all_of(node.getBody()->without_terminator(), llvm::IsaPred<graph::ReshapeOp>))
      fail("fusion left a part of one of our ops outside any kernel");
    return {.shape = formulasOf(graph::shapeOf(node)),
            .ids = {idOf(node)},
            .replaces = {node.getInner() ? -1 : idOf(node)}};
  }

  void add(Operation *op, ValueRange inputs, Step step) {
    for (Value input : inputs) {
      Operation *producer = input.getDefiningOp();
      auto earlier = positions.find(producer);
      if (earlier == positions.end())
        step.inputs.emplace_back(-1, idOf(producer));
      else
        step.inputs.emplace_back(earlier->second, cast<OpResult>(input).getResultNumber());
    }
    positions[op] = std::ssize(fused.steps);
    fused.steps.push_back(std::move(step));
  }

  SymbolTable kernels;
  DenseMap<Operation *, int64_t> positions;
};

} // namespace

runtime::FusedGraph fuseGraph(StringRef text) {
  Compilation compilation;
  OwningOpRef<ModuleOp> module = parseGraph(compilation.context, text);
  runFusion(*module);
  StepReader reader(*module);
  for (graph::FuncOp function : llvm::to_vector(module->getOps<graph::FuncOp>()))
    if (function.getExamples())
      for (Operation &op : *function.getBody())
        reader.read(&op);
  return std::move(reader.fused);
}

} // namespace fly
