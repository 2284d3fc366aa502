#include "Schedule/Contract/Staging.h"

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {
namespace {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kPieceBytes = ActivationSource::kPieceBytes,
                  kPieceWords = ActivationSource::kPieceWords;

int64_t bytesOf(Product &product) { return product.operandType().getWidth() / 8; }

/// `bySlot` has the same words of each slot's tile, and `first` is where they start for the panel's
/// first column, in bytes. A group of waves wants each word of all slots side by side.
void writeWords(Product &product, const MatrixInstruction &instruction, ArrayRef<Value> bySlot,
                const IndexExpr &first, const IndexExpr &column) {
  Builder &b = product.kernel.b;
  const MatrixUnit &unit = instruction.unit;
  int64_t panel = *product.op.getPanel(), wordStride = panel * unit.slots * kWordBytes;
  auto write = [&](Value words, int64_t word, const IndexExpr &inPiece) {
    WriteOp::create(
        b, words, product.stagedActivations(),
        product.kernel.emit((first + inPiece.withoutConstant()).floorDiv(bytesOf(product))),
        word * wordStride + inPiece.getConstant(), totalBits(words.getType()) / 8);
  };
  for (int64_t word = 0; word < laneCount(bySlot.front().getType()); ++word) {
    if (instruction.waves > 1)
      write(
          b.fromLanes(llvm::map_to_vector(bySlot, [&](Value each) { return b.lane(each, word); })),
          word, column * unit.slots * kWordBytes);
    else if (word % kPieceWords == 0)
      for (auto [slot, words] : llvm::enumerate(bySlot))
        write(b.slice(words, word, kPieceWords), word,
              placeInPiece(unit, panel, column, static_cast<int64_t>(slot)) * kPieceBytes);
  }
}

void clearFlags(Product &product, const TermPlan &plan, const MatrixUnit &unit,
                const IndexExpr &job) {
  ScheduledKernel &kernel = product.kernel;
  // No staging has fewer jobs.
  constexpr int64_t kClearers = 2 * kLeastPanel;
  Value first = kernel.emit(job), end = kernel.emit(product.streams());
  kernel.ifThen(kernel.isBelow(first, kClearers), [&] {
    kernel.loop(first, end, kClearers, {}, [&](Value stream, ValueRange) {
      Value flag = flagOf(product, plan, unit, kernel.bindCounter(stream, product.streams()));
      WriteOp::create(kernel.b, kernel.b.integer(kernel.b.getI32Type(), 0),
                      product.stagedActivations(), flag, 0, kFlagBytes);
      return SmallVector<Value>();
    });
  });
}

} // namespace

int64_t roundsOf(const TermPlan &plan, const MatrixUnit &unit) {
  return llvm::divideCeilSigned(plan.tiles(), int64_t(unit.slots)) + 1;
}

int64_t stagedDepth(const TermPlan &plan, const MatrixUnit &unit) {
  return roundsOf(plan, unit) * unit.slots * plan.tileSize();
}

Value flagOf(Product &product, const TermPlan &plan, const MatrixUnit &unit,
             const IndexExpr &stream) {
  int64_t panel = *product.op.getPanel();
  return product.kernel.emit(product.columns.ceilDiv(panel) * (panel * stagedDepth(plan, unit)) +
                             stream * (kFlagBytes / bytesOf(product)));
}

/// A thread takes the same few terms of each tile of a round. Its neighbours take the next columns
/// and then the next terms, so that a wave both reads and writes whole sectors.
void scheduleStaging(Product &product, const TermPlan &plan, const MatrixInstruction &instruction) {
  constexpr int64_t kNeighbours = 8;
  ScheduledKernel &kernel = product.kernel;
  const MatrixUnit &unit = instruction.unit;
  int64_t panel = *product.op.getPanel(), rounds = roundsOf(plan, unit);
  int64_t lanes = std::max<int64_t>(kTermPiece, plan.order.size()), runs = plan.tileSize() / lanes;
  Indices shape = {product.columns.ceilDiv(panel), rounds, panel / kNeighbours, runs, kNeighbours};
  auto stage = [&](const Indices &job) {
    IndexExpr inPanel = job[2] * kNeighbours + job[4];
    Place place = {0, 0, kernel.clampBelow(job[0] * panel + inPanel, product.columns)};
    SmallVector<Value> bySlot;
    for (int64_t slot = 0; slot < unit.slots; ++slot)
      bySlot.push_back(
          activationWords(product, plan, place, job[1] * unit.slots + slot, job[3] * lanes, lanes));
    IndexExpr run = (job[0] * rounds + job[1]) * runs + job[3];
    writeWords(product, instruction, bySlot, run * (lanes * bytesOf(product) * unit.slots * panel),
               inPanel);
  };
  kernel.forEachThread(shape, [&](const Indices &job) {
    if (kernel.machine.overlapsLaunches) {
      AwaitEarlierOp::create(kernel.b);
      AdmitNextOp::create(kernel.b);
    }
    if (product.groups)
      kernel.ifThen(kernel.b.compare(Builder::Predicate::ult, kernel.emit(job[0]),
                                     product.groups->panelsInUse()),
                    [&] { stage(job); });
    else
      stage(job);
    if (product.streams() != 0)
      clearFlags(product, plan, unit, linearize(job, shape));
  });
}

} // namespace fly
