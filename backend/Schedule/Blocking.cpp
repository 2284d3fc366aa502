#include "Schedule/Blocking.h"

#include "Schedule/BlockingFormula.h"
#include "Support/Log.h"

#include <numeric>

namespace fly {
namespace {

// Cycles of one multiprocessor, fitted on an H100 (benchmarks/fit_cycles.py). Other chips use them
// in proportion to their lanes and their matrix units.
constexpr double kFittedLanes = 128, kFittedMatrixTerms = 2048;

/// For each 4,096 weights; the steps also for each 8 columns.
constexpr Fitted kPairDecode = {"kPairDecode", 65}, kOtherDecode = {"kOtherDecode", 162},
                 kWaveStep = {"kWaveStep", 13.3}, kGroupStep = {"kGroupStep", 9.4};
/// For each 256 activations, and for each tile of rows in a turn.
constexpr Fitted kStaging = {"kStaging", 5.6}, kAddressing = {"kAddressing", 16};
/// What a turn and a block wait for, where no other block fills the gap.
constexpr Fitted kTurnLatency = {"kTurnLatency", 270}, kBlockLatency = {"kBlockLatency", 1250};
/// The parts of a turn's work that nothing hides: in one wave, among resident blocks, at the end.
constexpr Fitted kWaveShare = {"kWaveShare", 0.65}, kBlockShare = {"kBlockShare", 0.25},
                 kLastShare = {"kLastShare", 0.5};

// With staged activations (benchmarks/fit_phases.py). The step and the decodes count as above.
constexpr Fitted kRingStep = {"kRingStep", 17.2}, kRingPairDecode = {"kRingPairDecode", 169},
                 kRingOtherDecode = {"kRingOtherDecode", 271};
/// What a turn of one group of waves waits for, and the share of its own work that comes on top.
constexpr Fitted kRingTurnLatency = {"kRingTurnLatency", 819},
                 kRingGroupShare = {"kRingGroupShare", 0.51};
/// For each tile of outputs; and for each 1,024 of its sums, which lanes finish or else exchange.
constexpr Fitted kRingStart = {"kRingStart", 1910}, kRingOutputs = {"kRingOutputs", 6.9},
                 kRingExchange = {"kRingExchange", 223};
/// What a stream waits for when it takes over another's sums, and for each 1,024 of them.
constexpr Fitted kHandoverLatency = {"kHandoverLatency", 767},
                 kHandoverSums = {"kHandoverSums", 138};
/// For each KiB of activations that a stream reads at another time than its neighbours do.
constexpr Fitted kRingSkew = {"kRingSkew", 45};
/// The other phases: a launch, and each KiB that one multiprocessor stages or adds up.
constexpr Fitted kPhaseLatency = {"kPhaseLatency", 564}, kPhaseStaging = {"kPhaseStaging", 57},
                 kPhaseAdding = {"kPhaseAdding", 102};

// Registers of a thread, fitted to what NVIDIA's assembler gives it (benchmarks/fit_registers.py).
constexpr Fitted kPairRegisters = {"kPairRegisters", 36}, kOtherRegisters = {"kOtherRegisters", 70};
/// For each weight of a turn that started steps still read, and for each staged word.
constexpr Fitted kInFlightRegisters = {"kInFlightRegisters", 0.225},
                 kStagedRegisters = {"kStagedRegisters", 1.7};
/// With staged activations, where no barrier keeps the assembler from decoding further ahead.
constexpr Fitted kRingPairRegisters = {"kRingPairRegisters", 29},
                 kRingOtherRegisters = {"kRingOtherRegisters", 52},
                 kRingInFlightRegisters = {"kRingInFlightRegisters", 0.42};
/// In passes, whose branches keep it from doing so.
constexpr Fitted kPassRegisters = {"kPassRegisters", 12};

/// What a norm adds to the staging, to a block's wait and to the registers. These were set by hand,
/// from the times of whole layers.
constexpr double kNormStaging = 30, kNormLatency = 1500, kNormRegisters = 24;

/// For narrow operands, set by hand from the instructions: a decode beside that of 16-bit pairs,
/// and what it takes to promote one sum.
constexpr double kNarrowDecodeShare = 0.3, kPromotingOps = 2;

/// Of a launch that cannot start before the last has ended: some 2 us, set by hand.
constexpr double kLaunchGap = 4000;

/// LLVM keeps the addresses of a stream's epilogue through its main loop.
constexpr double kStreamRegisters = 48;
/// A block with a producer has no more registers than its estimate asks for, and would spill these.
/// A wide panel has no more to ask for, and a narrower one in its place would decode twice.
constexpr double kLongDecodeRegisters = 96;

/// A second wave in a SIMD hides the first one's waits.
constexpr int64_t kMaxRegisters = 255, kLeastWaves = 2;
constexpr int64_t kMinThreads = 128, kMaxThreads = 512;
constexpr int64_t kMaxColumns = 256, kMaxScalarColumns = 8;
/// With fewer columns, waves do as well on their own.
constexpr int64_t kGroupColumns = 32;
/// One place is in use, one is about to be free, and the others fill.
constexpr int64_t kLeastRingTurns = 3, kMostRingTurns = 4;
constexpr int64_t kSignalsBytes = 128;
/// What a group's instruction needs beside its sums.
constexpr int64_t kInstructionRegisters = 32;

double ceilDiv(int64_t dividend, int64_t divisor) {
  return static_cast<double>(llvm::divideCeil(dividend, divisor));
}

class Estimate {
public:
  Estimate(const Machine &machine, const ProductShape &shape, const Blocking &blocking)
      : machine(machine), unit(blocking.unit), shape(shape), blocking(blocking),
        waves(blocking.rowWaves * blocking.termWaves), threads(waves * machine.waveSize),
        termsInTurn(blocking.termWaves * unit.slots * blocking.terms),
        columns(std::max<int64_t>(blocking.columns, unit.columns)) {}

  bool fits() const {
    // A lane that multiplies by itself also holds a longer tile's activations, perhaps widened.
    int64_t copies = blocking.instruction ? 0 : shape.elementBytes == 2 && !shape.hasDot ? 2 : 1;
    int64_t held = copies * (blocking.terms - shape.tileSizes.front());
    return threads >= kMinThreads && threads <= kMaxThreads &&
           allThreads() == shape.threads.value_or(allThreads()) &&
           sharedBytes() <= machine.sharedBytes && residentsByRegisters() > 0 &&
           wholeRegisters() <=
               std::min({kMaxRegisters, machine.laneRegisters() / kLeastWaves - held,
                         machine.registerFile / int64_t(llvm::alignTo(threads, kMinThreads))}) &&
           shape.accumulators * blocking.sums() <= shape.mostSums &&
           (!machine.trialRows || machine.trialRows == blocking.rows()) &&
           blocking.streams <= resident() * machine.processors && fillsSimds() &&
           (!blocking.grouped() || blocking.rowWaves % blocking.instruction->waves == 0);
  }

  template <typename Number>
  Number cycles() const {
    using std::pow;
    int64_t rows = blocking.rows();
    double blocksEach = blocksOnProcessor();
    double rounds = std::ceil(blocksEach / resident());

    double slower = kFittedLanes / machine.lanesInCycle;
    double bytes =
        shape.codeBits / 8.0 * shape.accumulators * shape.batches * shape.rows * shape.depth;
    double reading = bytes / (machine.bytesInCycle * machine.processors);
    if (shape.isStaged)
      return ringCycles<Number>(slower, blocksEach, rounds, reading);

    Number decode = Number(decodeCycles()) * decodeShare();
    Number staging = Number(kStaging) + ifNormalised(kNormStaging);
    Number blockLatency = Number(kBlockLatency) + ifNormalised(kNormLatency);
    Number turn = shape.accumulators * rows * termsInTurn / 4096.0 *
                      (decode * slower + step<Number>() * columns / 8) +
                  staging * slower * blocking.columns * termsInTurn / 256 +
                  Number(kAddressing) * slower * waves * blocking.rowTiles(shape.accumulators) +
                  promotingCycles();
    Number working =
        blocksEach * turn * (1 + Number(kBlockShare) / std::min<double>(resident(), blocksEach));
    Number waiting = rounds * (Number(kTurnLatency) + Number(kWaveShare) * turn / waves);
    Number computing =
        ceilDiv(shape.depth, termsInTurn) * (working + waiting) + rounds * blockLatency;
    // The two overlap, though not wholly.
    return pow(pow(computing, 4) + pow(reading, 4), 0.25) + Number(kLastShare) * turn;
  }

  /// Of a thread: its sums, two turns of codes, a turn of activations, and the decoded weights that
  /// started steps still read.
  template <typename Number>
  Number registers() const {
    int64_t tiles = blocking.rowTiles(shape.accumulators);
    double weights = tiles * unit.rowsPerLine * blocking.terms;
    int64_t sums = (shape.compensates ? 3
                    : shape.promotes  ? 2
                                      : 1) *
                   tiles * unit.sumsPerLane * columns / unit.columns;
    if (shape.promotes && blocking.grouped())
      sums = sums / 2 + unit.sumsPerLane * blocking.columnsInPass() / unit.columns;
    // The scales of a turn, and of the next.
    if (shape.promotes)
      sums += 2 * tiles * (unit.lanesShareRows ? unit.rowsPerLine : unit.sumsPerLane);
    // Bytes are multiplied as they were read.
    double decoded = shape.elementBytes != 1 ? weights : shape.codeBits < 8 ? weights / 2 : 0;
    if (shape.isStaged && blocking.grouped())
      return Number(!shape.decodesPairs ? kRingOtherRegisters
                    : shape.promotes    ? kPassRegisters
                                        : kRingPairRegisters) +
             sums + weights * shape.codeBits / 16 + Number(kRingInFlightRegisters) * decoded +
             (shape.isLong && columns < kMaxColumns / 2 ? kLongDecodeRegisters : 0);
    double staged =
        shape.isStaged && machine.copyBytes != 0 ? 0 : 4 * ceilDiv(turnBytes(), 16 * threads);
    // A ring's words are only copied, and so take no registers beside their own.
    Number staging = shape.isStaged ? Number(staged) : Number(kStagedRegisters) * staged;
    // Lanes that multiply have no step in flight while they decode.
    bool runsAhead = blocking.grouped() || (shape.isStaged && !machine.multipliesOnLanes);
    return Number(shape.decodesPairs ? kPairRegisters : kOtherRegisters) + sums +
           weights * shape.codeBits / 16 +
           Number(shape.isStaged ? kRingInFlightRegisters : kInFlightRegisters) *
               (runsAhead ? decoded : 0) +
           staging + ifNormalised(kNormRegisters) + (blocking.streams != 0 ? kStreamRegisters : 0);
  }

  int64_t turnBytes() const {
    return blocking.columns * blocking.termWaves * unit.slots * shape.tileBytes(blocking.terms);
  }
  /// Of the outputs, each as many as a block has sums for.
  double tiles() const {
    return shape.batches * ceilDiv(shape.rows, blocking.rows()) *
           ceilDiv(shape.columns, blocking.columns);
  }
  /// The least that `SumExchange` needs.
  int64_t exchangeBytes() const {
    return shape.accumulators * blocking.termWaves * std::max(unit.columns, unit.slots) *
           (blocking.rows() + 4) * 4;
  }

  /// That run at once.
  int64_t residentsInUse() const {
    return std::min<int64_t>(resident(), std::lround(blocksOnProcessor()));
  }

private:
  int64_t allThreads() const { return threads + blocking.producerThreads(); }

  double blocksOnProcessor() const {
    double blocks = blocking.streams != 0 ? blocking.streams : shape.splits * tiles();
    return std::ceil(blocks / machine.processors);
  }

  int64_t residentsByRegisters() const {
    int64_t count = machine.registerFile / (threads * wholeRegisters());
    // NVIDIA's assembler refuses a block that starts with too few for any one instruction.
    int64_t together = shape.promotes ? blocking.columnsInPass() : columns;
    int64_t least = unit.sumsPerLane * together / unit.columns + kInstructionRegisters;
    while (blocking.hasProducer && count > 0 &&
           (machine.consumerRegisters(threads, count) < wholeRegisters() ||
            machine.registersAtStart(allThreads(), count) < least))
      --count;
    return count;
  }

  int64_t resident() const {
    return std::min({residentsByRegisters(), machine.sharedBytes / sharedBytes(),
                     machine.simds * machine.wavesInSimd * machine.waveSize / allThreads()});
  }

  /// Waves that multiply staged activations by themselves need a partner to alternate with.
  bool fillsSimds() const {
    return !shape.isStaged || blocking.grouped() ||
           (waves % machine.simds == 0 && waves * resident() >= kLeastWaves * machine.simds);
  }

  /// What the busiest block takes on.
  struct Share {
    double turns, tiles = 1, handovers = 0, skewedTurns = 0;
  };

  Share shareOfBlock() const {
    auto turns = static_cast<int64_t>(ceilDiv(shape.depth, termsInTurn * shape.splits));
    if (blocking.streams == 0)
      return {double(turns)};
    int64_t streams = blocking.streams, all = std::lround(tiles()), grain = blocking.grainOf(turns);
    int64_t whole = all / streams - int64_t(all % streams != 0 && all > streams);
    auto run =
        static_cast<int64_t>(ceilDiv((all - whole * streams) * turns, streams * grain)) * grain;
    double others =
        run % turns == 0 ? 0 : std::max(ceilDiv(turns, run) - double(turns % run == 0), 1.0);
    bool isSkewed = turns / std::gcd(turns, run) > Blocking::kPlacesInPanel;
    return {double(whole * turns + run), ceilDiv(all, streams), others, isSkewed ? double(run) : 0};
  }

  template <typename Number>
  Number ringTurnCycles(double slower) const {
    using std::pow;
    double weights = shape.accumulators * blocking.rows() * termsInTurn / 4096.0;
    Number multiplying = Number(kRingStep) * stepShare() * (weights * columns / 8);
    // Lanes that are on the same line and in the same slot decode the same weights.
    double repeats = double(machine.waveSize) / (unit.lines * unit.slots);
    Number decoding =
        Number(decodeCycles()) * (slower * repeats * weights * decodeShare()) + promotingCycles();
    // A wave that multiplies by itself reads all of the turn's activations.
    double sharing = blocking.grouped()
                         ? 0
                         : double(blocking.rowWaves * turnBytes()) / machine.sharedBytesInCycle;
    double overlap = machine.multipliesOnLanes ? 1 : 2;
    Number computing = pow(pow(multiplying, overlap) + pow(decoding, overlap), 1 / overlap);
    return pow(pow(computing, 4) + pow(sharing, 4), 0.25);
  }

  /// The loop is bound by a processor's work, by one group's turns or by the memory.
  template <typename Number>
  Number ringCycles(double slower, double blocksEach, double rounds, double reading) const {
    using std::pow;
    auto [turns, tilesEach, handovers, skewedTurns] = shareOfBlock();
    // Streams take the panels one after the other.
    if (blocking.streams != 0)
      reading *= ceilDiv(shape.columns, blocking.columns);
    auto turn = ringTurnCycles<Number>(slower);
    Number groupTurn =
        Number(kRingTurnLatency) + Number(kRingGroupShare) * turn / ceilDiv(waves, machine.simds);
    Number skew = Number(kRingSkew) * (blocksEach * skewedTurns * turnBytes() / 1024);
    Number loop = pow(pow(turns * blocksEach * turn, 4) + pow(turns * rounds * groupTurn, 4) +
                          pow(reading, 4) + pow(skew, 4),
                      0.25);

    double sums = blocksEach * shape.accumulators * blocking.sums() / 1024.0;
    double columnsEach = shape.batches * shape.columns / (1024.0 * machine.processors);
    double added = shape.splits > 1 ? 4 * shape.splits * shape.accumulators * shape.rows : 0;
    Number launch = Number(kPhaseLatency) + (machine.overlapsLaunches ? 0 : kLaunchGap);
    return loop +
           (Number(kRingStart) * rounds +
            Number(blocking.sumsInLanes() ? kRingOutputs : kRingExchange) * sums) *
               tilesEach +
           Number(kHandoverLatency) * handovers +
           Number(kHandoverSums) * (sums * (handovers + (handovers > 0))) +
           launch * (shape.splits > 1 ? 2 : 1) +
           Number(kPhaseStaging) * (columnsEach * 2 * shape.depth * shape.elementBytes) +
           Number(kPhaseAdding) * (columnsEach * added);
  }

  const Fitted &decodeCycles() const {
    if (shape.isStaged && blocking.grouped())
      return shape.decodesPairs ? kRingPairDecode : kRingOtherDecode;
    return shape.decodesPairs ? kPairDecode : kOtherDecode;
  }

  double decodeShare() const { return shape.elementBytes == 1 ? kNarrowDecodeShare : 1; }

  /// Of a step, beside the chip and the instruction that the constants were fitted to.
  double stepShare() const {
    return kFittedMatrixTerms / machine.matrixTermsInCycle /
           (blocking.instruction ? blocking.instruction->rate : 1);
  }

  double promotingCycles() const {
    return shape.promotes
               ? kPromotingOps * shape.accumulators * blocking.sums() / machine.lanesInCycle
               : 0;
  }

  double ifNormalised(double cost) const { return shape.normalises() ? cost : 0; }

  /// The cycles to multiply 4,096 weights by 8 columns.
  template <typename Number>
  Number step() const {
    if (!blocking.instruction)
      return 4096.0 * 8 / machine.lanesInCycle / (shape.hasDot ? unit.depth : 1);
    return Number(blocking.grouped() ? kGroupStep : kWaveStep) * stepShare();
  }

  int64_t sharedBytes() const {
    constexpr int64_t kMostPadding = 32;
    int64_t pieces = blocking.termWaves * shape.tileBytes(blocking.terms) / 16;
    int64_t ring = blocking.ringTurns * turnBytes();
    if (!shape.isStaged)
      ring += blocking.ringTurns * (pieces * kMostPadding + 128 * blocking.termWaves);
    int64_t both = blocking.streams != 0 ? ring + exchangeBytes() : std::max(ring, exchangeBytes());
    return both + (shape.isStaged && blocking.grouped() ? kSignalsBytes : 0) +
           (shape.normalises() ? threads * shape.bytesForThread : 0);
  }

  int64_t wholeRegisters() const { return std::lround(registers<double>()); }

  const Machine &machine;
  const MatrixUnit &unit;
  const ProductShape &shape;
  const Blocking &blocking;
  int64_t waves, threads, termsInTurn, columns;
};

SmallVector<int64_t> rowTilesFor(const MatrixUnit &unit, const ProductShape &shape,
                                 int64_t columns) {
  // Eight rows of a lane then share each word.
  if (shape.packedAcrossRows)
    return {8 / unit.rowsPerLine};
  // With more, the assembler spills.
  if (shape.isStaged)
    return unit.rowsPerLine == 1 ? SmallVector<int64_t>{1, 2, 4} : SmallVector<int64_t>{1, 2};
  // More rows save reading the activations again, which matters only if there are many.
  if (columns <= 2 * unit.columns)
    return {std::max<int64_t>(2 / unit.rowsPerLine / shape.accumulators, 1)};
  return {1, 2, 4};
}

SmallVector<int64_t> rowsInLaneFor(const MatrixUnit &unit, const ProductShape &shape,
                                   int64_t columns) {
  auto rows = llvm::map_to_vector(rowTilesFor(unit, shape, columns),
                                  [&](int64_t tiles) { return tiles * unit.rowsPerLine; });
  // Accumulators that share a tile leave registers for as many columns as one has.
  if (rows.front() == 2 && shape.accumulators % 2 == 0)
    rows.push_back(1);
  return rows;
}

/// Where each lane reads a long stretch of its own, one load touches more lines than the cache can
/// look up in time.
SmallVector<int64_t> tileSizesFor(const ProductShape &shape) {
  constexpr int64_t kMostBits = 256;
  return llvm::filter_to_vector(shape.tileSizes, [&](int64_t terms) {
    return shape.isStaged || shape.codeBits <= 8 || terms == shape.tileSizes.front() ||
           terms * shape.codeBits <= kMostBits;
  });
}

MatrixUnit scalarUnit(const Machine &machine, const ProductShape &shape) {
  return {.lines = machine.waveSize / 4,
          .depth = static_cast<unsigned>(4 / shape.elementBytes),
          .columns = 1,
          .lanesShareRows = true,
          .sumsPerLane = 1,
          .laneStep = 0};
}

const MatrixInstruction *groupInstructionOf(ArrayRef<const MatrixInstruction *> instructions) {
  const auto *found = llvm::find_if(instructions, [](auto *each) { return each->waves > 1; });
  return found == instructions.end() ? nullptr : *found;
}

/// The first of a group of waves if it suits this many columns, or else the first of one wave.
const MatrixInstruction *instructionFor(ArrayRef<const MatrixInstruction *> instructions,
                                        const ProductShape &shape, int64_t columns) {
  const MatrixInstruction *grouped = groupInstructionOf(instructions);
  if (grouped && (shape.isStaged || (columns >= kGroupColumns && columns <= grouped->mostColumns)))
    return grouped;
  const auto *single = llvm::find_if(instructions, [](auto *each) { return each->waves == 1; });
  return single == instructions.end() ? nullptr : *single;
}

/// None, or one or two for each processor. Few tiles do better with splits.
SmallVector<int64_t> streamsFor(const Machine &machine, const ProductShape &shape,
                                const Blocking &blocking) {
  if (shape.streams)
    return {*shape.streams};
  SmallVector<int64_t> counts = {0};
  for (int64_t streams : {machine.processors, 2 * machine.processors})
    if (2 * Estimate(machine, shape, blocking).tiles() > streams)
      counts.push_back(streams);
  return counts;
}

Blocking withRing(const Machine &machine, const ProductShape &shape, Blocking blocking,
                  int64_t streams) {
  // The driver keeps this much for each block.
  constexpr int64_t kReservedBytes = 1024;
  blocking.streams = streams;
  blocking.hasProducer = blocking.grouped();
  Estimate estimate(machine, shape, blocking);
  int64_t together = std::max<int64_t>(llvm::divideCeil(streams, machine.processors), 1);
  int64_t room = (machine.sharedBytes + kReservedBytes) / together - kReservedBytes - kSignalsBytes;
  if (blocking.grouped())
    blocking.ringTurns =
        std::clamp((room - (streams != 0 ? estimate.exchangeBytes() : 0)) / estimate.turnBytes(),
                   kLeastRingTurns, kMostRingTurns);
  blocking.spareBytes = room - blocking.ringTurns * estimate.turnBytes();
  return blocking;
}

std::multimap<double, Blocking> estimateAll(const Machine &machine,
                                            ArrayRef<const MatrixInstruction *> instructions,
                                            const ProductShape &shape) {
  std::multimap<double, Blocking> ranked;
  auto consider = [&](const Blocking &plain) {
    for (int64_t streams : streamsFor(machine, shape, plain)) {
      Blocking blocking = shape.isStaged ? withRing(machine, shape, plain, streams) : plain;
      if (Estimate estimate(machine, shape, blocking); estimate.fits()) {
        blocking.residents = std::max<int64_t>(estimate.residentsInUse(), 1);
        ranked.emplace(estimate.cycles<double>(), blocking);
      }
    }
  };
  for (int64_t columns = std::max<int64_t>(shape.panel, 1);
       columns <= (shape.panel ? shape.panel : shape.columns); columns *= 2) {
    const MatrixInstruction *instruction = instructionFor(instructions, shape, columns);
    MatrixUnit unit = instruction ? instruction->unit : scalarUnit(machine, shape);
    if (columns < std::min<int64_t>(shape.columns, unit.columns) ||
        columns > (instruction ? kMaxColumns : kMaxScalarColumns))
      continue;
    for (int64_t rows : rowsInLaneFor(unit, shape, columns))
      for (int64_t rowWaves : {1, 2, 3, 4, 6, 7, 8, 12, 14, 16})
        for (int64_t termWaves : {1, 2, 4, 8, 16})
          for (int64_t terms : tileSizesFor(shape))
            consider({instruction, unit, columns, rows, rowWaves, termWaves, terms});
  }
  return ranked;
}

} // namespace

int64_t Blocking::columnsInPass() const {
  return columns > kMaxColumns / 2 ? columns / 2 : columns;
}

const MatrixInstruction *instructionForPhases(ArrayRef<const MatrixInstruction *> instructions) {
  const MatrixInstruction *grouped = groupInstructionOf(instructions);
  return grouped || instructions.empty() ? grouped : instructions.front();
}

std::vector<Blocking> rankBlockings(const Machine &machine,
                                    ArrayRef<const MatrixInstruction *> instructions,
                                    const ProductShape &shape) {
  std::multimap<double, Blocking> ranked = estimateAll(machine, instructions, shape);
  auto blockings = llvm::make_second_range(ranked);
  return {blockings.begin(), blockings.end()};
}

EstimatedBlocking bestBlocking(const Machine &machine,
                               ArrayRef<const MatrixInstruction *> instructions,
                               const ProductShape &shape) {
  std::multimap<double, Blocking> ranked = estimateAll(machine, instructions, shape);
  return ranked.empty() ? EstimatedBlocking()
                        : EstimatedBlocking{ranked.begin()->second, ranked.begin()->first};
}

double cyclesWithVendor(const Machine &machine, const ProductShape &shape) {
  // The shares of the matrix unit's rate and of the memory's that the two reach on an H100.
  constexpr double kVendorShare = 0.87, kDecodeShare = 0.9;
  // Where it is close, a decode in pairs is fused all the same, which spares the scratch.
  constexpr double kShareBesidePairs = 0.8;
  double share = shape.decodesPairs ? kShareBesidePairs : kVendorShare;
  double weights = shape.accumulators * shape.rows * shape.depth;
  double decoding =
      weights * (shape.codeBits / 8.0 + shape.elementBytes) / (kDecodeShare * machine.bytesInCycle);
  double multiplying = weights * shape.columns / (share * machine.matrixTermsInCycle);
  return (decoding + multiplying) / machine.processors + double(kRingStart);
}

void logBlocking(const Machine &machine, const ProductShape &shape, const Blocking &blocking) {
  if (!loggingEnabled())
    return;
  log(llvm::formatv(
      "blocking: {0} columns, {1} rows in a lane, {2} x {3} waves, {4} terms, {5} streams",
      blocking.columns, blocking.rowsInLane, blocking.rowWaves, blocking.termWaves, blocking.terms,
      blocking.streams));
  Estimate estimate(machine, shape, blocking);
  json::Value formulas = json::Object{{"cycles", estimate.cycles<Formula>()},
                                      {"registers", estimate.registers<Formula>()}};
  log(llvm::formatv("estimate: {0}", formulas));
}

} // namespace fly
