#include "Dialect/MatrixInstructions.h"

#include <deque>

namespace fly {
namespace {

template <typename T>
constexpr TypeGetter kType = [](MLIRContext *context) -> Type { return T::get(context); };
constexpr TypeGetter kF16 = kType<Float16Type>, kBF16 = kType<BFloat16Type>,
                     kF32 = kType<Float32Type>;

template <unsigned Bits, IntegerType::SignednessSemantics Sign = IntegerType::Signless>
constexpr TypeGetter kInteger =
    [](MLIRContext *context) -> Type { return IntegerType::get(context, Bits, Sign); };
constexpr TypeGetter kI32 = kInteger<32>;

struct Element {
  StringLiteral name;
  TypeGetter type;
  unsigned bits = 8;
};

constexpr Element kE4M3 = {"e4m3", kType<Float8E4M3FNType>},
                  kE5M2 = {"e5m2", kType<Float8E5M2Type>};
constexpr Element kBytes[] = {{"s8", kInteger<8>}, {"u8", kInteger<8, IntegerType::Unsigned>}};
constexpr Element kOcp[] = {kE4M3, kE5M2};
constexpr Element kFnuz[] = {{"e4m3fnuz", kType<Float8E4M3FNUZType>},
                             {"e5m2fnuz", kType<Float8E5M2FNUZType>}};
constexpr Element kMicroscaling[] = {{"e2m1", kType<Float4E2M1FNType>, 4},
                                     {"e2m3", kType<Float6E2M3FNType>, 6},
                                     {"e3m2", kType<Float6E3M2FNType>, 6},
                                     kE4M3,
                                     kE5M2};

/// An instruction that takes any of the elements on either side. Each pair gets a name of its own.
struct NarrowRow {
  ArrayRef<Element> elements;
  MatrixInstruction like;
};

constexpr MatrixUnit kByteWarp = {
    .lines = 8, .rowsPerLine = 2, .depth = 8, .columns = 8, .lanesShareRows = true, .laneStep = 2};
constexpr MatrixUnit kWarp = {
    .lines = 8, .rowsPerLine = 2, .columns = 8, .lanesShareRows = true, .laneStep = 2};
constexpr MatrixUnit kTuringWarp = {
    .lines = 8, .rowsPerLine = 2, .depth = 2, .columns = 8, .lanesShareRows = true, .laneStep = 2};
constexpr MatrixUnit kRdna3 = {
    .slots = 1, .depth = 16, .sumsPerLane = 8, .laneStep = 1, .sumStep = 2};
constexpr MatrixUnit kRdna4 = {.slots = 2, .depth = 8, .sumsPerLane = 8, .laneStep = 8};

// clang-format off
constexpr MatrixInstruction kInstructions[] = {
    {.name = "mma.m16n8k16.f16", .feature = "mma",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = kWarp, .op = "nvvm.mma.sync"},
    {.name = "mma.m16n8k16.bf16", .feature = "mma",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = kWarp, .op = "nvvm.mma.sync",
     .takesBits = true},
    {.name = "mma.m16n8k8.f16", .feature = "turing",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = kTuringWarp, .op = "nvvm.mma.sync"},
    {.name = "wgmma.m64k16.f16", .feature = "wgmma",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = kWarp, .op = "wgmma.mma_async",
     .waves = 4, .mostColumns = 256},
    {.name = "wgmma.m64k16.bf16", .feature = "wgmma",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = kWarp, .op = "wgmma.mma_async",
     .waves = 4, .mostColumns = 256},

    {.name = "mfma.16x16x32.f16", .feature = "cdna4",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = {.depth = 8},
     .op = "rocdl.mfma.f32.16x16x32.f16"},
    {.name = "mfma.16x16x32.bf16", .feature = "cdna4",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = {.depth = 8},
     .op = "rocdl.mfma.f32.16x16x32.bf16"},
    {.name = "mfma.16x16x16.f16", .feature = "cdna",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = {.depth = 4},
     .op = "rocdl.mfma.f32.16x16x16f16"},
    {.name = "mfma.16x16x16.bf16", .feature = "cdna2",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = {.depth = 4},
     .op = "rocdl.mfma.f32.16x16x16bf16.1k", .takesBits = true},
    {.name = "mfma.16x16x8.bf16", .feature = "cdna1",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = {.depth = 2},
     .op = "rocdl.mfma.f32.16x16x8bf16", .takesBits = true},

    {.name = "wmma.rdna3.16x16x16.f16", .feature = "rdna3",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = kRdna3,
     .op = "rocdl.wmma.f32.16x16x16.f16"},
    {.name = "wmma.rdna3.16x16x16.bf16", .feature = "rdna3",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = kRdna3,
     .op = "rocdl.wmma.f32.16x16x16.bf16", .takesBits = true},
    {.name = "wmma.rdna4.16x16x16.f16", .feature = "rdna4",
     .weights = kF16, .activations = kF16, .sums = kF32, .unit = kRdna4,
     .op = "rocdl.wmma.f32.16x16x16.f16"},
    {.name = "wmma.rdna4.16x16x16.bf16", .feature = "rdna4",
     .weights = kBF16, .activations = kBF16, .sums = kF32, .unit = kRdna4,
     .op = "rocdl.wmma.f32.16x16x16.bf16", .takesBits = true},
};

constexpr NarrowRow kNarrowRows[] = {
    {kBytes, {.name = "mma.m16n8k32", .feature = "mma", .sums = kI32, .unit = kByteWarp,
              .op = "nvvm.mma.sync", .takesBits = true, .rate = 2}},
    {kOcp, {.name = "mma.m16n8k32", .feature = "ada", .sums = kF32, .unit = kByteWarp,
            .op = "nvvm.mma.sync", .takesBits = true, .rate = 2, .hasShortSums = true}},
    {kBytes, {.name = "wgmma.m64k32", .feature = "wgmma", .sums = kI32, .unit = kByteWarp,
              .op = "wgmma.mma_async", .waves = 4, .mostColumns = 256, .rate = 2}},
    {kOcp, {.name = "wgmma.m64k32", .feature = "wgmma", .sums = kF32, .unit = kByteWarp,
            .op = "wgmma.mma_async", .waves = 4, .mostColumns = 256, .rate = 2,
            .hasShortSums = true}},

    {kMicroscaling, {.name = "mfma.16x16x128", .feature = "cdna4", .sums = kF32,
                     .unit = {.depth = 32}, .op = "rocdl.mfma.scale.f32.16x16x128.f8f6f4",
                     .rate = 2, .isScaled = true}},
    {kBytes, {.name = "mfma.16x16x64", .feature = "cdna4", .sums = kI32, .unit = {.depth = 16},
              .op = "rocdl.mfma.i32.16x16x64.i8", .rate = 2}},
    {kBytes, {.name = "mfma.16x16x32", .feature = "cdna3", .sums = kI32, .unit = {.depth = 8},
              .op = "rocdl.mfma.i32.16x16x32.i8", .rate = 2}},
    {kFnuz, {.name = "mfma.16x16x32", .feature = "cdna3", .sums = kF32, .unit = {.depth = 8},
             .op = "rocdl.mfma.f32.16x16x32.{0}.{1}", .rate = 2}},
    {kBytes, {.name = "mfma.16x16x16", .feature = "early-cdna", .sums = kI32, .unit = {.depth = 4},
              .op = "rocdl.mfma.i32.16x16x16i8"}},

    {kBytes, {.name = "wmma.rdna3.16x16x16", .feature = "rdna3", .sums = kI32, .unit = kRdna3,
              .op = "rocdl.wmma.i32.16x16x16.iu8"}},
    {kBytes, {.name = "wmma.rdna4.16x16x16", .feature = "rdna4", .sums = kI32, .unit = kRdna4,
              .op = "rocdl.wmma.i32.16x16x16.iu8", .rate = 2}},
    {kOcp, {.name = "wmma.rdna4.16x16x16", .feature = "rdna4", .sums = kF32, .unit = kRdna4,
            .op = "rocdl.wmma.f32.16x16x16.{0}_{1}", .rate = 2}},
};
// clang-format on

struct Table {
  Table() : rows(std::begin(kInstructions), std::end(kInstructions)) {
    for (const auto &[elements, like] : kNarrowRows) {
      for (const Element &activations : elements) {
        for (const Element &weights : elements) {
          MatrixInstruction &row = rows.emplace_back(like);
          row.name = names.emplace_back(
              llvm::formatv("{0}.{1}.{2}", like.name, weights.name, activations.name));
          row.weights = weights.type;
          row.activations = activations.type;
          row.rate *= std::max(weights.bits, activations.bits) < 8 ? 2 : 1;
        }
      }
    }
  }

  std::vector<MatrixInstruction> rows;
  std::deque<std::string> names;
};

} // namespace

ArrayRef<MatrixInstruction> allMatrixInstructions() {
  // Never destroyed, as a thread may still compile while the process ends.
  static const Table *const kTable = new Table();
  return kTable->rows;
}

const MatrixInstruction *findMatrixInstruction(StringRef name) {
  ArrayRef<MatrixInstruction> rows = allMatrixInstructions();
  const auto *found = std::ranges::find(rows, name, &MatrixInstruction::name);
  return found == rows.end() ? nullptr : found;
}

} // namespace fly
