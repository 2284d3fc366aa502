// These intrinsics name their registers. The amx dialect leaves that to LLVM, and with it the
// moments at which the unit is set up.
#include "Target/CPU/Amx.h"

namespace fly::amx {
namespace {

constexpr int64_t kTileRows = 16, kRowBytes = 64, kPitchBytes = 4 * BlockDotOp::kSide;
/// The sums have the registers before these.
constexpr int64_t kWeights = 4, kActivations = 6, kRegisters = 8;

} // namespace

void setUp(Builder &b, BlockUnitOp unit) {
  if (unit.getTerms() == 0) {
    b.intrinsic("llvm.x86.tilerelease", Type(), {});
    return;
  }
  constexpr int64_t kPalette = 1, kBytesAt = 16, kRowsAt = 48;
  int64_t terms = std::min<int64_t>(unit.getTerms(), BlockDotOp::kStepTerms);
  std::array<int64_t, 64> settings = {kPalette};
  for (int64_t tile = 0; tile < kRegisters; ++tile) {
    settings[kBytesAt + 2 * tile] = tile >= kWeights && tile < kActivations ? terms : kRowBytes;
    settings[kRowsAt + tile] = tile >= kActivations ? terms / 4 : kTileRows;
  }
  Value bytes = b.integers(b.getI8Type(), settings);
  Builder entry(&unit->getParentOfType<LLVM::LLVMFuncOp>().front().front());
  Value slot = LLVM::AllocaOp::create(entry, LLVM::LLVMPointerType::get(b.getContext()),
                                      bytes.getType(), entry.integer(b.getI32Type(), 1));
  LLVM::StoreOp::create(b, bytes, slot);
  b.intrinsic("llvm.x86.ldtilecfg", Type(), slot);
}

void multiply(Builder &b, BlockDotOp dot, Value memory) {
  auto tile = [&](int64_t number) { return b.integer(b.getI8Type(), number); };
  auto move = [&](StringRef name, int64_t number, Value offset, int64_t further, int64_t stride) {
    Value address = LLVM::GEPOp::create(b, memory.getType(), b.getI8Type(), memory,
                                        b.add(b.resize(offset, 64), further));
    b.intrinsic(name, Type(), {tile(number), address, b.integer(b.getI64Type(), stride)});
  };
  constexpr StringLiteral kLoad = "llvm.x86.tileloadd64";
  for (int64_t sums = 0; sums < kWeights; ++sums) {
    if (dot.getStart())
      move(kLoad, sums, dot.getStart(), sums % 2 * kRowBytes, /*stride=*/0);
    else
      b.intrinsic("llvm.x86.tilezero", Type(), tile(sums));
  }
  std::string name = llvm::formatv("llvm.x86.tdpb{0}{1}d", dot.getSignedWeights() ? 's' : 'u',
                                   dot.getSignedActivations() ? 's' : 'u');
  auto rowBytes = static_cast<int64_t>(dot.getRowBytes());
  for (int64_t term = 0; term < dot.getTerms(); term += BlockDotOp::kStepTerms) {
    for (int64_t half : {0, 1}) {
      move(kLoad, kWeights + half, dot.getWeights(), half * kTileRows * rowBytes + term, rowBytes);
      move(kLoad, kActivations + half, dot.getActivations(),
           term / 4 * kPitchBytes + half * kRowBytes, kPitchBytes);
    }
    for (int64_t sums = 0; sums < kWeights; ++sums)
      b.intrinsic(name, Type(),
                  {tile(sums), tile(kWeights + sums / 2), tile(kActivations + sums % 2)});
  }
  for (int64_t sums = 0; sums < kWeights; ++sums)
    move("llvm.x86.tilestored64", sums, dot.getSums(),
         sums / 2 * kTileRows * kPitchBytes + sums % 2 * kRowBytes, kPitchBytes);
}

} // namespace fly::amx
