#include "Schedule/Contract/Staging.h"

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {
namespace {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kPieceBytes = ActivationSource::kPieceBytes,
                  kPieceWords = ActivationSource::kPieceWords;

IndexExpr stagedColumns(Product &product) {
  int64_t panel = *product.op.getPanel();
  return product.columns.ceilDiv(panel) * panel;
}

/// `bySlot` has the same words of the tiles of some slots, and `first` is where they start for the
/// panel's first column, in bytes. A group of waves wants each word of all slots side by side.
void writeWords(Product &product, const MatrixInstruction &instruction, ArrayRef<Value> bySlot,
                const IndexExpr &firstSlot, const IndexExpr &first, const IndexExpr &column) {
  Builder &b = product.kernel.b;
  const MatrixUnit &unit = instruction.unit;
  int64_t panel = *product.op.getPanel(), wordStride = panel * unit.slots * kWordBytes;
  auto write = [&](Value words, int64_t word, const IndexExpr &inPiece) {
    WriteOp::create(
        b, words, product.stagedActivations(),
        product.kernel.emit((first + inPiece.withoutConstant()).floorDiv(product.stagedUnit())),
        word * wordStride + inPiece.getConstant(), totalBits(words.getType()) / 8);
  };
  for (int64_t word = 0; word < laneCount(bySlot.front().getType()); ++word) {
    if (instruction.waves > 1)
      write(
          b.fromLanes(llvm::map_to_vector(bySlot, [&](Value each) { return b.lane(each, word); })),
          word, (column * unit.slots + firstSlot) * kWordBytes);
    else if (word % kPieceWords == 0)
      for (auto [slot, words] : llvm::enumerate(bySlot))
        write(b.slice(words, word, kPieceWords), word,
              placeInPiece(unit, panel, column, firstSlot + static_cast<int64_t>(slot)) *
                  kPieceBytes);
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

/// A job is the same few terms of each tile of a round, for one column.
class Stager {
public:
  Stager(Product &product, const TermPlan &plan, const MatrixInstruction &instruction)
      : product(product), kernel(product.kernel), b(kernel.b), plan(plan), instruction(instruction),
        unit(instruction.unit), panel(*product.op.getPanel()), rounds(roundsOf(plan, unit)),
        lanes(std::max(kTermPiece, stagedRun(product, plan))), runs(plan.tileSize() / lanes) {}

  /// Neighbouring threads take the next columns and then the next terms, so that a wave both reads
  /// and writes whole sectors.
  void byThreads() {
    Indices shape = {product.columns.ceilDiv(panel), rounds, panel / kNeighbours, runs,
                     kNeighbours};
    kernel.forEachThread(shape, [&](const Indices &job) {
      ifInUse(job[0],
              [&] { stage(job[0], job[2] * kNeighbours + job[4], job[1], job[3], 0, unit.slots); });
      if (product.streams() != 0)
        clearFlags(product, plan, unit, linearize(job, shape));
    });
  }

  /// A block takes whole columns, whose statistics it works out first. It takes several only where
  /// that leaves enough blocks.
  void byColumns() {
    constexpr int64_t kThreads = 256, kEnoughBlocks = 512;
    kernel.threads = kernel.siblings.threads.value_or(kThreads);
    int64_t columns = std::clamp<int64_t>(
        llvm::bit_floor<uint64_t>(product.op.getTypicalM() / kEnoughBlocks), 1, kNeighbours);
    // With few columns the chip would wait for a few long jobs.
    int64_t slots = std::cmp_less(product.op.getTypicalM(), kEnoughBlocks) ? 1 : unit.slots;
    Indices grid = {product.columns.ceilDiv(panel), panel / columns};
    IndexExpr blocks = fly::product(grid);
    Value number = kernel.toIndex(BlockIdOp::create(b));
    kernel.ifThen(kernel.isBelow(number, blocks), [&] {
      IndexExpr block = kernel.bindCounter(number, blocks);
      IndexExpr thread = kernel.bindCounter(kernel.toIndex(ThreadIdOp::create(b)), kernel.threads);
      Indices at = delinearize(block, grid);
      ifInUse(at[0], [&] {
        product.statistics.emit(product, {0, 0, block * columns}, columns);
        kernel.ifThen(kernel.isBelow(kernel.emit(thread), columns),
                      [&] { product.statistics.stage(product, block * columns + thread); });
        Indices shape = {rounds, runs, columns, unit.slots / slots};
        int64_t jobs = fly::product(shape).getConstant();
        kernel.loop(kernel.emit(thread), kernel.emit(jobs), kernel.threads, {},
                    [&](Value job, ValueRange) {
                      Indices own = delinearize(kernel.bindCounter(job, jobs), shape);
                      stage(at[0], at[1] * columns + own[2], own[0], own[1], own[3] * slots, slots);
                      return SmallVector<Value>();
                    });
      });
      if (product.streams() != 0)
        clearFlags(product, plan, unit, block * kernel.threads + thread);
    });
    kernel.finish(blocks, 1);
  }

private:
  static constexpr int64_t kNeighbours = 8;

  /// It also waits for the launch before, and admits the next.
  void ifInUse(const IndexExpr &ofPanel, function_ref<void()> body) {
    if (kernel.machine.overlapsLaunches) {
      AwaitEarlierOp::create(b);
      AdmitNextOp::create(b);
    }
    if (product.groups)
      kernel.ifThen(
          b.compare(Builder::Predicate::ult, kernel.emit(ofPanel), product.groups->panelsInUse()),
          body);
    else
      body();
  }

  void stage(const IndexExpr &ofPanel, const IndexExpr &inPanel, const IndexExpr &round,
             const IndexExpr &run, const IndexExpr &firstSlot, int64_t slots) {
    Place place = {0, 0, kernel.clampBelow(ofPanel * panel + inPanel, product.columns)};
    SmallVector<Value> bySlot;
    for (int64_t slot = 0; slot < slots; ++slot)
      bySlot.push_back(activationWords(product, plan, place, round * unit.slots + firstSlot + slot,
                                       run * lanes, lanes));
    int64_t runBytes = product.stagedTileBytes(plan.tileSize()) / runs * unit.slots * panel;
    writeWords(product, instruction, bySlot, firstSlot,
               ((ofPanel * rounds + round) * runs + run) * runBytes, inPanel);
  }

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  const TermPlan &plan;
  const MatrixInstruction &instruction;
  const MatrixUnit &unit;
  const int64_t panel, rounds, lanes, runs;
};

} // namespace

int64_t roundsOf(const TermPlan &plan, const MatrixUnit &unit) {
  return llvm::divideCeilSigned(plan.tiles(), int64_t(unit.slots)) + 1;
}

int64_t bytesOfColumn(const Product &product, const TermPlan &plan, const MatrixUnit &unit) {
  return roundsOf(plan, unit) * unit.slots * product.stagedTileBytes(plan.tileSize()) +
         product.statistics.bytesForColumn();
}

void placeStatistics(Product &product, const TermPlan &plan, const MatrixUnit &unit) {
  product.statistics.stagedAt = stagedColumns(product) * (bytesOfColumn(product, plan, unit) -
                                                          product.statistics.bytesForColumn());
}

Value flagOf(Product &product, const TermPlan &plan, const MatrixUnit &unit,
             const IndexExpr &stream) {
  IndexExpr bytes =
      stagedColumns(product) * bytesOfColumn(product, plan, unit) + stream * kFlagBytes;
  return product.kernel.emit(bytes.floorDiv(product.stagedUnit()));
}

void scheduleStaging(Product &product, const TermPlan &plan, const MatrixInstruction &instruction) {
  Stager stager(product, plan, instruction);
  if (product.statistics.bytesForColumn() > 0)
    stager.byColumns();
  else
    stager.byThreads();
}

} // namespace fly
