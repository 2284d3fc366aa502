#include "Schedule/Attend/AttentionBlocking.h"

namespace fly {
namespace {

/// A lane reads its terms in whole pieces.
constexpr int64_t kPieceTerms = 8;
constexpr int64_t kMostRegisters = 232, kOtherRegisters = 32;
constexpr int64_t kMostThreads = 512, kMostSlices = 4;

bool suits(const MatrixInstruction &row, const Machine &machine, const AttentionShape &shape) {
  const MatrixUnit &unit = row.unit;
  return row.waves == 1 && unit.lines * unit.slots == machine.waveSize &&
         shape.queries <= unit.rows() && shape.depth % (unit.slots * kPieceTerms) == 0 &&
         shape.columns % (2 * int64_t(unit.lines)) == 0;
}

/// Of a lane: its queries, a turn's keys and values, and its sums.
int64_t registersOf(const AttentionBlocking &blocking, const AttentionShape &shape) {
  const MatrixUnit &unit = blocking.unit();
  int64_t words = shape.depth / unit.slots / 2;
  int64_t columns = shape.columns / blocking.slices / unit.lines;
  return kOtherRegisters + words * (unit.rowsPerLine + blocking.keyTiles) +
         columns * (blocking.keyTiles * blocking.sumsInStep() / 2 + unit.sumsPerLane);
}

} // namespace

std::optional<AttentionBlocking> AttentionBlocking::choose(const Machine &machine,
                                                           const AttentionShape &shape) {
  auto rows = machine.matrixInstructions(shape.operands, shape.operands);
  auto *found = llvm::find_if(rows, [&](auto *row) { return suits(*row, machine, shape); });
  if (found == rows.end())
    return std::nullopt;
  const MatrixUnit &unit = (*found)->unit;
  AttentionBlocking blocking = {*found, 1, std::max<int64_t>(unit.terms() / unit.lines, 1), 1};

  auto blocks = [&] { return shape.groups * shape.parts * blocking.slices; };
  auto isTooLarge = [&] { return registersOf(blocking, shape) > kMostRegisters; };
  while (shape.columns % (4 * blocking.slices * unit.lines) == 0 &&
         (isTooLarge() || (2 * blocks() <= machine.processors && blocking.slices < kMostSlices)))
    blocking.slices *= 2;
  if (isTooLarge())
    return std::nullopt;

  // As many waves as fill the chip once, so that they hide each other's reads.
  int64_t resident = machine.registerFile / (registersOf(blocking, shape) * machine.waveSize);
  int64_t bytesForWave = shape.queries * (shape.columns / blocking.slices + 2) * 4;
  int64_t wanted = std::min({resident / int64_t(llvm::divideCeil(blocks(), machine.processors)),
                             kMostThreads / machine.waveSize, machine.sharedBytes / bytesForWave});
  blocking.waves = std::max<int64_t>(wanted / machine.simds * machine.simds, 2);
  // So few waves hide little, and leave each other the registers for a second turn.
  blocking.prefetches = machine.putsReadsOff && blocking.waves <= 2 * machine.simds;
  return blocking;
}

} // namespace fly
