#include "Target/CPU/CpuTarget.h"

#include "Target/CPU/VectorFields.h"
#include "Target/CPU/VectorLowering.h"
#include "Target/Codegen.h"
#include "Target/Lowering.h"
#include "Target/Portable.h"

#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

namespace fly {
namespace {

struct Chip {
  std::string name;
  std::string features;
  Permutes permutes;
  bool convertsToBFloat = false;
};

/// Fixed levels, for reading and testing the code that other hosts get.
constexpr std::pair<StringLiteral, Permutes> kLevels[] = {
    {"x86-64", Permutes::None}, {"x86-64-v3", Permutes::Avx2}, {"x86-64-v4", Permutes::Avx512}};

Chip hostChip() {
  llvm::StringMap<bool> present = llvm::sys::getHostCPUFeatures();
  std::vector<std::string> features;
  for (const auto &feature : present)
    features.push_back((feature.second ? "+" : "-") + feature.first().str());
  llvm::sort(features);
  return {llvm::sys::getHostCPUName().str(), llvm::join(features, ","),
          present.lookup("avx512bw") ? Permutes::Avx512
          : present.lookup("avx2")   ? Permutes::Avx2
                                     : Permutes::None,
          present.lookup("avx512bf16")};
}

Machine cpuMachine(const Chip &chip) {
  Permutes permutes = chip.permutes;
  bool wide = permutes == Permutes::Avx512;
  return {.tileStoreBytes = 256,
          .tileLoadBytes = 128,
          .maxTile = 256,
          .maxTileReach = 256,
          .minLanes = 16,
          .maxLanes = 32,
          .widestAccess = 64,
          .permuteEntries = wide ? 64U : 16U,
          .registerTableEntries = permutes == Permutes::None ? 0
                                  : wide                     ? 256U
                                                             : 64U,
          .tableSetBytes = 32 << 10,
          .permutesOnlyBytes = !wide,
          .widensHalfProducts = !chip.convertsToBFloat,
          .vectorFloats = wide ? 16U : 8U,
          .vectorRegisters = wide ? 32U : 16U};
}

class CpuTarget : public Target {
public:
  explicit CpuTarget(const Chip &chip)
      : Target(chip.name + " " + chip.features, cpuMachine(chip)), chip(chip) {}

  std::optional<SmallVector<Value>> lower(Builder &b, Operation *op) const override {
    using Results = std::optional<SmallVector<Value>>;
    auto ifAny = [](Value value) { return value ? Results({value}) : std::nullopt; };
    return llvm::TypeSwitch<Operation *, Results>(op)
        .Case([&](WorkRangeOp) {
          return Results(
              {hostParameter(op, HostParameter::Begin), hostParameter(op, HostParameter::End)});
        })
        .Case([&](AssertOp check) {
          b.ifThen(b.bitXor(check.getCondition(), 1), [&] {
            LLVM::StoreOp::create(b, b.integer(b.getI32Type(), static_cast<int>(check.getFault())),
                                  hostParameter(op, HostParameter::Fault));
          });
          return Results(std::in_place);
        })
        .Case([&](vector::ExtractOp extract) {
          Value source = extract.getSource();
          if (!extract->use_empty() && extract.getType().isF32() && source.getDefiningOp() &&
              source.hasNUsesOrMore(4))
            extractThroughMemory(source);
          return Results();
        })
        .Case([&](UnpackOp unpack) {
          unsigned floats = chip.permutes == Permutes::None ? 0 : machine.vectorFloats;
          return ifAny(laneCount(unpack.getType()) > 1 ? unpackByShuffle(b, unpack, floats)
                                                       : Value());
        })
        .Case([&](LookupOp lookup) {
          bool fits = laneCount(lookup.getTable().getType()) <= machine.registerTableEntries &&
                      laneCount(lookup.getType()) > 1 && elementBits(lookup.getType()) > 1;
          return ifAny(fits ? lookUpInVectors(b, lookup, chip.permutes) : Value());
        })
        .Case([&](arith::TruncFOp round) {
          if (!getElementTypeOrSelf(round.getType()).isBF16())
            return Results();
          bool natively = chip.convertsToBFloat && laneCount(round.getType()) % 16 == 0;
          return Results({(natively ? roundToBFloatNatively : roundToBFloat)(b, round.getIn())});
        })
        .Default(std::nullopt);
  }

  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const override {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    return fly::createTargetMachine(llvm::sys::getProcessTriple(), chip.name, chip.features);
  }

  std::string prepare(llvm::Function &entry, unsigned /*blockThreads*/) const override {
    entry.addFnAttr(llvm::Attribute::NoUnwind);
    entry.addFnAttr("prefer-vector-width", "512");
    return "function(lower-expect,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
           "loop-mssa(loop-rotate,licm),early-cse,adce)";
  }

private:
  Chip chip;
};

} // namespace

std::unique_ptr<Target> createCpuTarget(StringRef chip) {
  if (chip == "cpu") {
    static const Chip kHost = hostChip();
    return std::make_unique<CpuTarget>(kHost);
  }
  for (auto [name, permutes] : kLevels)
    if (name == chip && llvm::is_contained(knownCpuChips(), chip))
      return std::make_unique<CpuTarget>(Chip{name.str(), "", permutes});
  return nullptr;
}

SmallVector<StringRef> knownCpuChips() {
  SmallVector<StringRef> names = {"cpu"};
  if (llvm::Triple(llvm::sys::getProcessTriple()).isX86())
    llvm::append_range(names, llvm::make_first_range(kLevels));
  return names;
}

} // namespace fly
