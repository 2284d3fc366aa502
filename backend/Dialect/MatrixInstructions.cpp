#include "Dialect/MatrixInstructions.h"

namespace fly {
namespace {

template <typename T>
constexpr TypeGetter kType = [](MLIRContext *context) -> Type { return T::get(context); };
constexpr TypeGetter kF16 = kType<Float16Type>, kBF16 = kType<BFloat16Type>,
                     kF32 = kType<Float32Type>;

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
// clang-format on

} // namespace

ArrayRef<MatrixInstruction> allMatrixInstructions() { return kInstructions; }

const MatrixInstruction *findMatrixInstruction(StringRef name) {
  const auto *found =
      llvm::find_if(kInstructions, [&](const MatrixInstruction &row) { return row.name == name; });
  return found == std::end(kInstructions) ? nullptr : found;
}

} // namespace fly
