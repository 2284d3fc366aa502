// Weights go from device memory straight to the lane that decodes them, as the long side of the
// matrix instruction. Activations go through shared memory, in the order that the lanes want.
//
// In one turn each lane takes one tile of terms from each of its rows. The lanes of a line, and
// then the waves along the terms, take neighbouring tiles, so a block reads a long stretch of each
// row. At the end the waves' sums meet in shared memory and are added in a fixed order.
#include "Decode/WeightEmitter.h"
#include "Schedule/Blocking.h"
#include "Schedule/Product.h"
#include "Schedule/Schedule.h"
#include "Support/Log.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

constexpr int64_t kPieceBytes = 16, kPieceWords = 4, kBankRowBytes = 128;

/// The 16-bit floats that both factors were extended from, or else the factors themselves.
std::pair<Value, Value> narrowestFactors(Product &product) {
  auto activation = product.activation.getDefiningOp<arith::ExtFOp>();
  auto weight = product.weight.getDefiningOp<arith::ExtFOp>();
  Type half = activation ? activation.getIn().getType() : Type();
  if (half && weight && weight.getIn().getType() == half)
    return {activation.getIn(), weight.getIn()};
  return {product.activation, product.weight};
}

class GpuProduct {
public:
  GpuProduct(Product &product, Value activation, Value weight, const MatrixUnit &unit,
             const Blocking &blocking, TermPlan plan)
      : product(product), kernel(product.kernel), b(kernel.b), activation(activation),
        weight(weight), unit(unit), blocking(blocking), plan(std::move(plan)),
        elementBytes(elementBits(weight.getType()) / 8),
        piecesInTile(this->plan.tileSize() * elementBytes / kPieceBytes),
        tilesInTurn(blocking.termWaves * unit.slots),
        columnTiles(llvm::divideCeil(blocking.columns, unit.columns)),
        rowsInLane(blocking.rowTiles * unit.rowsPerLine),
        partials(blocking.termWaves * (isScalar() ? unit.slots : 1)) {
    // The padding spreads the pieces that neighbouring threads write over the banks.
    uint64_t neighbours = piecesInTile * (blocking.grouped() ? blocking.termWaves : 1);
    pieceStride = blocking.columns * unit.slots * kPieceBytes +
                  std::max<int64_t>(kBankRowBytes / llvm::bit_ceil(neighbours), kPieceBytes);
    turnBytes = blocking.termWaves * piecesInTile * pieceStride;
  }

  void run() {
    kernel.threads = blocking.rowWaves * blocking.termWaves * kernel.machine.waveSize;
    Indices grid = {product.batches, product.rows.ceilDiv(blocking.rows()),
                    product.columns.ceilDiv(blocking.columns)};
    IndexExpr blocks = fly::product(grid);
    int64_t tileBytes = partials * unit.columns * sumStride() * 4;
    tilesInRound = std::clamp<int64_t>(2 * turnBytes / tileBytes, 1, columnTiles);
    shared = kernel.allocateShared(std::max(2 * turnBytes, tilesInRound * tileBytes));

    Value block = kernel.toIndex(BlockIdOp::create(b));
    kernel.ifThen(kernel.isBelow(block, blocks), [&] {
      // Blocks with the same weights run together, and share them in the cache.
      Indices at = delinearize(kernel.bindCounter(block, blocks), grid);
      corner = {at[0], at[1] * blocking.rows(), at[2] * blocking.columns};
      locateThread(at[1]);
      storeSums(emitTurns());
    });
    kernel.kernel.setTurnSize(blocking.rows() * tilesInTurn * plan.tileSize());
    kernel.finish(blocks, 1);
  }

private:
  bool isScalar() const { return unit.columns == 1; }
  int64_t sumStride() const { return blocking.rows() + 1; }

  /// A counter of its own, so that nothing is divided again.
  IndexExpr named(const IndexExpr &value, int64_t extent) {
    return kernel.bindCounter(kernel.emit(value), extent);
  }

  void locateThread(const IndexExpr &rowBlock) {
    int64_t wave = kernel.machine.waveSize, lanesInLine = wave / unit.lines;
    thread = kernel.bindCounter(kernel.toIndex(ThreadIdOp::create(b)), kernel.threads);
    Indices at = delinearize(thread, {blocking.termWaves, blocking.rowWaves, wave});
    termWave = named(at[0], blocking.termWaves);
    if (blocking.grouped() && blocking.termWaves > 1)
      termWave = kernel.bindCounter(
          kernel.toIndex(UniformOp::create(b, b.resize(kernel.emit(termWave), 32))),
          blocking.termWaves);
    rowWave = named(at[1], blocking.rowWaves);
    line = named(unit.lanesShareRows ? at[2].floorDiv(lanesInLine) : at[2].mod(unit.lines),
                 unit.lines);
    inLine = named(unit.lanesShareRows ? at[2].mod(lanesInLine) : at[2].floorDiv(unit.lines),
                   lanesInLine);
    slot = inLine.mod(unit.slots);
    rows = product.rowsOfGroup((rowBlock * blocking.rowWaves + rowWave) * unit.lines + line,
                               rowsInLane);
  }

  /// Where a piece of a tile of activations is staged.
  IndexExpr stagedAt(const IndexExpr &turn, const IndexExpr &tile, const IndexExpr &piece,
                     const IndexExpr &column) const {
    IndexExpr inWave = unit.lanesShareRows ? column * unit.slots + tile.mod(unit.slots)
                                           : tile.mod(unit.slots) * blocking.columns + column;
    return turn.mod(2) * turnBytes +
           (tile.floorDiv(unit.slots) * piecesInTile + piece) * pieceStride +
           inWave * (blocking.grouped() ? 4 : kPieceBytes);
  }

  /// How far a word of a tile is staged from its first. A lane reads a piece whole, and a group of
  /// waves takes each word of a piece for all columns and slots.
  int64_t displacementOf(int64_t word) const {
    return word / kPieceWords * pieceStride +
           word % kPieceWords * blocking.columns * unit.slots * 4;
  }

  /// Tiles past the last one are staged as zeros, so their weights do not count.
  void stageActivations(const IndexExpr &turn) {
    int64_t lanes = std::max<int64_t>(kPieceBytes / elementBytes, plan.order.size());
    int64_t pieces = lanes * elementBytes / kPieceBytes;
    Indices shape = {blocking.columns, tilesInTurn, plan.tileSize() / lanes};
    int64_t jobs = fly::product(shape).getConstant();
    for (int64_t first = 0; first < jobs; first += kernel.threads) {
      Indices job = delinearize(kernel.clampBelow(thread + first, jobs), shape);
      IndexExpr tile = turn * tilesInTurn + job[1];
      Place place = {corner.batch, 0, kernel.clampBelow(corner.column + job[0], product.columns)};
      TermEmitter emitter = product.emitterAt(
          place, plan.termsAt(kernel.clampBelow(tile, plan.tiles()), job[2] * lanes, lanes), lanes);
      Value words = b.regroup(b.asBits(b.broadcast(emitter.terms.emit(activation), lanes)), 32);
      if (!tile.isBelow(plan.tiles()))
        words = b.select(kernel.isBelow(kernel.emit(tile), plan.tiles()), words,
                         b.integer(words.getType(), 0));
      auto write = [&] {
        IndexExpr offset = stagedAt(turn, job[1], job[2] * pieces, job[0]);
        int64_t together = blocking.grouped() ? 1 : kPieceWords;
        for (int64_t word = 0; word < pieces * kPieceWords; word += together)
          WriteOp::create(b, b.slice(words, word, together), shared,
                          kernel.emit(offset.withoutConstant()),
                          offset.getConstant() + displacementOf(word), together * 4);
      };
      if (first + kernel.threads <= jobs)
        write();
      else
        kernel.ifThen(kernel.isBelow(kernel.emit(thread), jobs - first), write);
    }
  }

  Value readActivations(const IndexExpr &turn, int64_t columnTile, int64_t firstPiece,
                        int64_t pieces) {
    IndexExpr column = line.mod(std::min<int64_t>(unit.columns, blocking.columns));
    SmallVector<Value> parts;
    for (int64_t piece = firstPiece; piece < firstPiece + pieces; ++piece) {
      IndexExpr offset =
          stagedAt(turn, termWave * unit.slots + slot, piece, column + columnTile * unit.columns);
      parts.push_back(ReadOp::create(b, Builder::withLanes(b.getI32Type(), kPieceWords), shared,
                                     kernel.emit(offset.withoutConstant()), offset.getConstant(),
                                     kPieceBytes));
    }
    return b.concatenate(parts);
  }

  Value decode(const IndexExpr &row, const IndexExpr &tile, int64_t first, int64_t count) {
    SmallVector<Value> runs;
    for (int64_t term = first; term < first + count; term += plan.lanes()) {
      TermEmitter emitter = product.emitterAt({corner.batch, row, 0},
                                              plan.termsAt(tile, term, plan.lanes()), plan.lanes());
      runs.push_back(WeightEmitter(emitter.terms, weight).emitWords());
    }
    return b.concatenate(runs);
  }

  Value multiply(Value weights, Value activations, Value sums) {
    if (!isScalar())
      return MatrixStepOp::create(b, weights, activations, sums, blocking.instruction->name);
    if (elementBytes == 2)
      return DotPairOp::create(b, weights, activations, sums, weight.getType());
    return math::FmaOp::create(b, b.bitcast(weights, b.getF32Type()),
                               b.bitcast(activations, b.getF32Type()), sums);
  }

  /// `sums` are by tile of columns, and then of rows.
  SmallVector<Value> emitTurn(const IndexExpr &turn, SmallVector<Value> sums) {
    stageActivations(turn);
    if (blocking.grouped())
      MatrixFenceOp::create(b);
    BarrierOp::create(b);
    IndexExpr tile =
        kernel.clampBelow(turn * tilesInTurn + termWave * unit.slots + slot, plan.tiles());
    // A few weights at a time, so that decoding and multiplying overlap.
    int64_t count = std::max(plan.lanes(), unit.depth);
    for (int64_t first = 0; first < plan.tileSize(); first += count) {
      auto weights =
          llvm::map_to_vector(rows, [&](auto &row) { return decode(row, tile, first, count); });
      if (blocking.grouped())
        startSteps(turn, first * elementBytes / 4, weights, sums);
      else
        runSteps(turn, first * elementBytes / kPieceBytes, weights, sums);
    }
    if (blocking.grouped())
      for (Value &sum : sums)
        sum = MatrixWaitOp::create(b, sum);
    return sums;
  }

  int64_t wordsInStep() const { return unit.depth * elementBytes / 4; }

  Value weightsOfStep(ArrayRef<Value> weights, int64_t rowTile, int64_t word) {
    return b.concatenate(
        llvm::map_to_vector(weights.slice(rowTile * unit.rowsPerLine, unit.rowsPerLine),
                            [&](Value row) { return b.slice(row, word, wordsInStep()); }));
  }

  void startSteps(const IndexExpr &turn, int64_t firstWord, ArrayRef<Value> weights,
                  MutableArrayRef<Value> sums) {
    Value offset = kernel.emit(stagedAt(turn, termWave * unit.slots, 0, 0));
    for (int64_t word = 0; word < laneCount(weights.front().getType()); word += wordsInStep())
      for (auto [rowTile, sum] : llvm::enumerate(sums))
        sum = MatrixStartOp::create(b, weightsOfStep(weights, rowTile, word), shared, offset,
                                    displacementOf(firstWord + word), sum,
                                    blocking.instruction->name);
  }

  void runSteps(const IndexExpr &turn, int64_t firstPiece, ArrayRef<Value> weights,
                MutableArrayRef<Value> sums) {
    int64_t stepWords = wordsInStep();
    int64_t pieces = llvm::divideCeil(stepWords, kPieceWords);
    for (int64_t piece = 0; piece * kPieceWords < laneCount(weights.front().getType());
         piece += pieces) {
      for (int64_t columnTile = 0; columnTile < columnTiles; ++columnTile) {
        Value activations = readActivations(turn, columnTile, firstPiece + piece, pieces);
        for (int64_t word = 0; word < pieces * kPieceWords; word += stepWords) {
          for (int64_t rowTile = 0; rowTile < blocking.rowTiles; ++rowTile) {
            Value &sum = sums[columnTile * blocking.rowTiles + rowTile];
            sum = multiply(weightsOfStep(weights, rowTile, piece * kPieceWords + word),
                           b.slice(activations, word, stepWords), sum);
          }
        }
      }
    }
  }

  SmallVector<Value> emitTurns() {
    int64_t turns = llvm::divideCeil(plan.tiles(), tilesInTurn);
    int64_t together = blocking.grouped() ? columnTiles : 1;
    Value zero = b.real(Builder::withLanes(b.getF32Type(), unit.sumsPerLane * together), 0);
    SmallVector<Value> zeros(columnTiles / together * blocking.rowTiles, zero);
    Value begin = kernel.emit(0), end = kernel.emit(turns);
    SmallVector<Value> sums = kernel.loop(begin, end, 1, zeros, [&](Value turn, ValueRange sums) {
      return emitTurn(kernel.bindCounter(turn, turns), sums);
    });
    sums.front().getDefiningOp()->setAttr(kPrefetchAttribute, b.getUnitAttr());
    if (!blocking.grouped())
      return sums;
    return llvm::map_to_vector(llvm::seq(columnTiles * blocking.rowTiles), [&](int64_t tile) {
      return b.slice(sums[tile % blocking.rowTiles], tile / blocking.rowTiles * unit.sumsPerLane,
                     unit.sumsPerLane);
    });
  }

  /// Where a wave's share of an output's sum is, for the columns of one round.
  IndexExpr sumAt(const IndexExpr &partial, const IndexExpr &column, const IndexExpr &row) const {
    return ((partial * tilesInRound * unit.columns + column) * sumStride() + row) * 4;
  }

  void writeSums(Value sums, int64_t columnTile, int64_t rowTile) {
    int64_t sumsInRow = unit.sumsPerLane / unit.rowsPerLine;
    IndexExpr partial = isScalar() ? termWave * unit.slots + slot : termWave;
    for (int64_t position = 0; position < unit.sumsPerLane; ++position) {
      IndexExpr other = inLine * unit.laneStep + position % sumsInRow * unit.sumStep;
      auto [rowLine, column] =
          unit.lanesShareRows ? std::pair(line, other) : std::pair(other, line);
      IndexExpr row = (rowWave * unit.lines + rowLine) * rowsInLane + rowTile * unit.rowsPerLine +
                      position / sumsInRow;
      IndexExpr offset = sumAt(partial, column + columnTile * unit.columns, row);
      WriteOp::create(b, b.asBits(b.lane(sums, position)), shared,
                      kernel.emit(offset.withoutConstant()), offset.getConstant(), 4);
    }
  }

  Value addPartials(const IndexExpr &column, const IndexExpr &row) {
    Value total;
    for (int64_t partial = 0; partial < partials; ++partial) {
      Value bits = ReadOp::create(b, b.getI32Type(), shared, kernel.emit(sumAt(0, column, row)),
                                  sumAt(partial, 0, 0).getConstant(), 4);
      Value sum = b.bitcast(bits, b.getF32Type());
      total = total ? b.binary<arith::AddFOp>(total, sum) : sum;
    }
    return total;
  }

  /// In rounds of as many columns as fit where the activations were.
  void storeSums(ArrayRef<Value> sums) {
    for (int64_t first = 0; first < columnTiles; first += tilesInRound) {
      int64_t tiles = std::min(tilesInRound, columnTiles - first);
      BarrierOp::create(b);
      for (int64_t columnTile = 0; columnTile < tiles; ++columnTile)
        for (int64_t rowTile = 0; rowTile < blocking.rowTiles; ++rowTile)
          writeSums(sums[(first + columnTile) * blocking.rowTiles + rowTile], columnTile, rowTile);
      BarrierOp::create(b);

      Indices shape = {std::min(tiles * unit.columns, blocking.columns), blocking.rows()};
      IndexExpr outputs = fly::product(shape);
      Value begin = kernel.emit(thread), end = kernel.emit(outputs);
      kernel.loop(begin, end, kernel.threads, {}, [&](Value output, ValueRange) {
        Indices at = delinearize(kernel.bindCounter(output, outputs), shape);
        product.finishOutput(
            {corner.batch, corner.row + at[1], corner.column + first * unit.columns + at[0]}, plan,
            [&] { return addPartials(at[0], at[1]); });
        return SmallVector<Value>();
      });
    }
  }

  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  Value activation, weight;
  const MatrixUnit unit;
  const Blocking blocking;
  const TermPlan plan;
  const int64_t elementBytes, piecesInTile, tilesInTurn, columnTiles, rowsInLane, partials;
  int64_t pieceStride, turnBytes, tilesInRound = 1;

  Value shared;
  /// The block's first output.
  Place corner;
  IndexExpr thread, rowWave, termWave, line, inLine, slot;
  Indices rows;
};

/// By the size of their tiles.
std::map<int64_t, TermPlan> possiblePlans(Product &product, bool packedAcrossRows) {
  std::map<int64_t, TermPlan> plans;
  for (int64_t elements : {16, 32, 64}) {
    std::optional<TermPlan> plan = product.planTerms(elements);
    // Where each weight needs reads of its own, only a short tile fits the registers.
    if (plan && (plans.empty() || (!packedAcrossRows && plan->varyingLoads <= 2)))
      plans.try_emplace(plan->tileSize(), *plan);
  }
  return plans;
}

} // namespace

bool scheduleGpuProduct(Product &product) {
  constexpr int64_t kManyRows = 1 << 14, kSomeBatches = 8;
  bool packedAcrossRows = product.isPackedAcrossRows();
  std::map<int64_t, TermPlan> plans = possiblePlans(product, packedAcrossRows);
  if (plans.empty())
    return false;

  const Machine &machine = product.kernel.machine;
  auto [activation, weight] = narrowestFactors(product);
  SmallVector<const MatrixInstruction *> instructions;
  if (*product.op.getBatch() > machine.dotColumns)
    instructions = machine.matrixInstructions(weight.getType(), activation.getType());
  TermEmitter longest = product.probe(plans.rbegin()->second);
  WeightEmitter weights(longest.terms, weight);
  ProductShape shape = {.batches = product.batches.asConstant().value_or(kSomeBatches),
                        .rows = product.rows.asConstant().value_or(kManyRows),
                        .columns = static_cast<int64_t>(llvm::PowerOf2Ceil(*product.op.getBatch())),
                        .depth = product.kernel.extentsOf(product.op).front().getConstant(),
                        .elementBytes = elementBits(weight.getType()) / 8,
                        .tileSizes = llvm::to_vector_of<int64_t>(llvm::make_first_range(plans)),
                        .packedAcrossRows = packedAcrossRows,
                        .codeBits = weights.storedBits(),
                        .decodesPairs = weights.decodesPairs()};
  std::vector<Blocking> ranked = rankBlockings(machine, instructions, shape);
  if (ranked.empty())
    return false;

  const Blocking &blocking = ranked[product.op.getVariant().value_or(0) % ranked.size()];
  TermPlan plan = plans.at(blocking.terms);
  TermEmitter chosen = product.probe(plan);
  plan.order = WeightEmitter(chosen.terms, weight).cheapestOrder();
  log(llvm::formatv("blocking: {0} columns, {1} row tiles, {2} x {3} waves, {4} terms",
                    blocking.columns, blocking.rowTiles, blocking.rowWaves, blocking.termWaves,
                    blocking.terms));
  GpuProduct(product, activation, weight, blocking.unit, blocking, plan).run();
  return true;
}

} // namespace fly
