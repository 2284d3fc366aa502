// What the compiler's library gives the runtime that loads it.
#include "Driver/Compiler.h"
#include "Driver/Regions.h"
#include "Driver/Targets.h"
#include "Driver/TextKernel.h"
#include "Support/BuildId.h"

#include "llvm/Config/llvm-config.h"

namespace fly {
namespace {

class Entry final : public runtime::Compiler {
public:
  std::string buildId() const override { return fly::buildId(); }
  std::string llvmVersion() const override { return LLVM_VERSION_STRING; }

  std::vector<std::string> chips() const override {
    SmallVector<StringRef> known = knownChips();
    return {known.begin(), known.end()};
  }

  void checkChip(const std::string &chip) const override {
    runtime::DelayFork delay;
    createTarget(chip);
  }

  runtime::Listing list(const std::string &kernel, const std::string &chip) const override {
    return listKernel(kernel, chip);
  }

  std::unique_ptr<runtime::TextKernel> parse(const std::string &kernel) const override {
    return parseTextKernel(kernel);
  }

  void keepVariant(const std::string &kernel, const std::string &chip,
                   int64_t variant) const override {
    fly::keepVariant(kernel, chip, variant);
  }

  runtime::Regions &regions() const override { return regionCompiler(); }
};

} // namespace
} // namespace fly

fly::runtime::Compiler *flyCompiler() { return new fly::Entry; }
