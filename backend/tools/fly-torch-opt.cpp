// Runs the compiler's stages one at a time: fly-torch-opt --chip=gfx942 --fly-schedule kernel.mlir
#include "Driver/Stages.h"
#include "Driver/Targets.h"
#include "Support/Error.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

namespace fly {
namespace {

class StagePass : public OperationPass<ModuleOp> {
public:
  StagePass(const Stage &stage, const std::string &chip)
      : OperationPass(TypeID::getFromOpaquePointer(&stage)), stage(stage), chip(chip) {}

  StringRef getName() const override { return stage.name; }
  StringRef getArgument() const override { return stage.name; }
  StringRef getDescription() const override { return stage.summary; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registerDialects(registry);
  }

protected:
  std::unique_ptr<Pass> clonePass() const override {
    return std::make_unique<StagePass>(stage, chip);
  }

  void runOnOperation() override {
    try {
      if (failed(stage.run(getOperation(), *createTarget(chip))))
        signalPassFailure();
    } catch (const Error &error) {
      getOperation().emitError(error.what());
      signalPassFailure();
    }
  }

private:
  const Stage &stage;
  const std::string &chip;
};

} // namespace
} // namespace fly

int main(int argc, char **argv) {
  llvm::cl::opt<std::string> chip("chip", llvm::cl::desc("The chip to compile for"),
                                  llvm::cl::init("cpu"));
  for (llvm::ArrayRef<fly::Stage> stages : {fly::algorithmStages(), fly::targetStages()})
    for (const fly::Stage &stage : stages)
      mlir::registerPass([&] { return std::make_unique<fly::StagePass>(stage, chip); });
  mlir::DialectRegistry registry;
  fly::registerDialects(registry);
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "fly-torch stages\n", registry));
}
