// Runs the compiler's passes and pipelines one at a time:
//   fly-torch-opt --chip=gfx942 --fly-schedule kernel.mlir
//   fly-torch-opt --fly-tile-pipeline=chip=sm_90 kernel.mlir
#include "Driver/Stages.h"
#include "Driver/Targets.h"
#include "Fusion/Passes.h"
#include "Import/ImportPass.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  llvm::cl::opt<std::string> chip("chip", llvm::cl::desc("The chip of passes that name none"),
                                  llvm::cl::init("cpu"));
  fly::registerPasses(chip.getValue());
  fly::graph::registerFusionPasses();
  fly::registerImportPass();
  mlir::DialectRegistry registry;
  registry.insert<fly::graph::GraphDialect>();
  fly::registerDialects(registry);
  for (llvm::StringRef known : fly::knownChips())
    fly::createTarget(known)->registerDialects(registry);
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "fly-torch passes\n", registry));
}
