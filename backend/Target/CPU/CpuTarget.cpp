#include "Target/CPU/CpuTarget.h"

#include "Runtime/Device.h"
#include "Target/CPU/Amx.h"
#include "Target/CPU/Dots.h"
#include "Target/CPU/VectorFields.h"
#include "Target/CPU/VectorLowering.h"
#include "Target/Codegen.h"
#include "Target/Lowering.h"
#include "Target/Portable.h"

#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/Support/Process.h"
#include "llvm/TargetParser/Host.h"

namespace fly {
namespace {

/// A fixed set of instructions, for reading and testing the code that other hosts get.
struct Level {
  StringLiteral name, triple, cpu, features;
  /// What a host needs for it, as Linux lists that.
  StringLiteral flags;
};

#define FLY_V3 "x86_64 abm avx2 bmi1 bmi2 f16c fma movbe"
#define FLY_V4 FLY_V3 " avx512bw avx512cd avx512dq avx512f avx512vl"
constexpr StringLiteral kX86 = "x86_64-unknown-linux-gnu", kArm = "aarch64-unknown-linux-gnu";
constexpr Level kLevels[] = {
    {"x86-64", kX86, "x86-64", "", "x86_64"},
    {"x86-64-v3", kX86, "x86-64-v3", "", FLY_V3},
    {"x86-64-v3-vnni", kX86, "x86-64-v3", "+avxvnni", FLY_V3 " avx_vnni"},
    {"x86-64-v4", kX86, "x86-64-v4", "", FLY_V4},
    {"x86-64-v4-vnni", kX86, "x86-64-v4", "+avx512vnni", FLY_V4 " avx512_vnni"},
    {"x86-64-v4-amx", kX86, "x86-64-v4", "+avx512vnni,+amx-tile,+amx-int8",
     FLY_V4 " avx512_vnni amx_int8"},
    {"aarch64-dotprod", kArm, "generic", "+v8.2a,+dotprod", "aarch64 asimddp"},
    {"aarch64-i8mm", kArm, "generic", "+v8.2a,+dotprod,+i8mm", "aarch64 asimddp i8mm"},
};
#undef FLY_V3
#undef FLY_V4

struct Chip {
  Chip(StringRef triple, StringRef name, std::string features)
      : triple(triple), name(name), features(std::move(features)),
        machine(createTargetMachine(triple, name, this->features)),
        dots(this->triple, [&](StringRef feature) { return has(feature); }) {
    if (this->triple.isAArch64())
      permutes = Permutes::Neon;
    if (!this->triple.isX86())
      return;
    permutes = has("avx512bw") ? Permutes::Avx512 : has("avx2") ? Permutes::Avx2 : Permutes::None;
    convertsToBFloat = has("avx512bf16");
    fusesMultiplyAdd = has("fma");
  }

  bool has(StringRef feature) const {
    return machine->getMCSubtargetInfo()->checkFeatures(("+" + feature).str());
  }

  llvm::Triple triple;
  std::string name, features;
  std::unique_ptr<llvm::TargetMachine> machine;
  Dots dots;
  Permutes permutes = Permutes::None;
  bool convertsToBFloat = false, fusesMultiplyAdd = true;
};

Chip *newHostChip() {
  llvm::StringMap<bool> present = llvm::sys::getHostCPUFeatures();
  // Whoever keeps torch's own kernels to AVX2 means ours too.
  if (present.lookup("avx2") && llvm::sys::Process::GetEnv("ATEN_CPU_CAPABILITY") == "avx2")
    return new Chip(kX86, "x86-64-v3", "");
  // Linux must have allowed it too.
  if (present.lookup("amx-int8"))
    present["amx-int8"] =
        llvm::is_contained(runtime::Device::get("cpu", 0).chip.features, "amx_int8");
  std::vector<std::string> features;
  for (const auto &feature : present)
    features.push_back((feature.second ? "+" : "-") + feature.first().str());
  llvm::sort(features);
  return new Chip(llvm::sys::getProcessTriple(), llvm::sys::getHostCPUName(),
                  llvm::join(features, ","));
}

Machine cpuMachine(const Chip &chip) {
  Permutes permutes = chip.permutes;
  bool wide = permutes == Permutes::Avx512;
  Machine machine = {.tileStoreBytes = 256,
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
  static constexpr CodeFormat kThroughHalves[] = {CodeFormat::E4M3, CodeFormat::E5M2,
                                                  CodeFormat::E2M3, CodeFormat::E3M2};
  // Six bits were timed on AVX2 alone; AVX-512 looks 64 entries up in one permute.
  if (permutes != Permutes::None)
    machine.conversions = ArrayRef(kThroughHalves).drop_back(permutes == Permutes::Avx2 ? 0 : 2);
  chip.dots.describe(machine);
  machine.dotsBlocks = wide && chip.has("amx-int8");
  return machine;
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
        .Case([&](DotOp dot) { return ifAny(chip.dots.lower(b, dot)); })
        .Case([&](BlockUnitOp unit) {
          if (!machine.dotsBlocks)
            fail("{0} has no matrix unit", identity);
          amx::setUp(b, unit);
          return Results(std::in_place);
        })
        .Case([&](BlockDotOp dot) {
          amx::multiply(b, dot, hostParameter(op, HostParameter::Shared));
          return Results(std::in_place);
        })
        .Case([&](UnpackOp unpack) {
          unsigned floats = chip.permutes < Permutes::Avx2 ? 0 : machine.vectorFloats;
          return ifAny(laneCount(unpack.getType()) > 1 ? unpackByShuffle(b, unpack, floats)
                                                       : Value());
        })
        .Case([&](LookupOp lookup) {
          if (Value converted = convertThroughHalves(b, lookup, machine.conversions))
            return Results({converted});
          bool fits = laneCount(lookup.getTable().getType()) <= machine.registerTableEntries &&
                      laneCount(lookup.getType()) > 1 && elementBits(lookup.getType()) > 1;
          return ifAny(fits ? lookUpInVectors(b, lookup, chip.permutes) : Value());
        })
        .Case([&](math::FmaOp fma) {
          if (chip.fusesMultiplyAdd || fma.getFastmath() != arith::FastMathFlags::contract)
            return Results();
          Value product = LLVM::FMulOp::create(b, fma.getA(), fma.getB());
          return Results({LLVM::FAddOp::create(b, product, fma.getC())});
        })
        .Case([&](arith::ExtFOp extend) {
          bool isOne = extend.getIn().getType().isF16() && extend.getType().isF32();
          return ifAny(isOne && chip.permutes >= Permutes::Avx2 ? extendHalf(b, extend.getIn())
                                                                : Value());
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
    return fly::createTargetMachine(chip.triple.str(), chip.name, chip.features);
  }

  std::string prepare(llvm::Function &entry, unsigned /*blockThreads*/) const override {
    entry.addFnAttr(llvm::Attribute::NoUnwind);
    entry.addFnAttr("prefer-vector-width", "512");
    return "function(lower-expect,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
           "loop-mssa(loop-rotate,licm),early-cse,adce)";
  }

private:
  const Chip &chip;
};

} // namespace

std::unique_ptr<Target> createCpuTarget(StringRef chip) {
  // The chips are never destroyed, as a thread may still compile while the process ends.
  if (chip == "cpu") {
    static const Chip *const kHost = newHostChip();
    return std::make_unique<CpuTarget>(*kHost);
  }
  const Level *level = std::ranges::find(kLevels, chip, &Level::name);
  if (level == std::end(kLevels))
    return nullptr;
  static const auto *const kChips = new std::vector<Chip>([] {
    std::vector<Chip> chips;
    for (const Level &each : kLevels)
      chips.emplace_back(each.triple, each.cpu, each.features.str());
    return chips;
  }());
  return std::make_unique<CpuTarget>((*kChips)[level - kLevels]);
}

SmallVector<StringRef> knownCpuChips() {
  SmallVector<StringRef> names = {"cpu"};
  for (const Level &level : kLevels)
    names.push_back(level.name);
  return names;
}

std::vector<std::string> flagsOfCpuLevel(StringRef chip) {
  auto flags = llvm::split(std::ranges::find(kLevels, chip, &Level::name)->flags, ' ');
  return {flags.begin(), flags.end()};
}

} // namespace fly
