#include "Schedule/Contract/GpuMainLoop.h"

#include "Transforms/Transforms.h"

namespace fly {

Value GpuMainLoop::multiply(Value weightWords, Value activationWords, Value sums) {
  if (const MatrixInstruction *instruction = work.blocking.instruction)
    return MatrixStepOp::create(b, weightWords, activationWords, sums, instruction->name);
  if (work.elementBytes() == 2)
    return DotPairOp::create(b, weightWords, activationWords, sums, work.product.operandType());
  return math::FmaOp::create(b, b.bitcast(weightWords, b.getF32Type()),
                             b.bitcast(activationWords, b.getF32Type()), sums);
}

/// Tiles of rows are counted through all accumulators.
Value GpuMainLoop::weightsOfStep(ArrayRef<Value> decoded, int64_t rowTile, int64_t word) {
  int64_t rows = work.unit.rowsPerLine;
  return b.concatenate(llvm::map_to_vector(decoded.slice(rowTile * rows, rows), [&](Value row) {
    return b.slice(row, word, wordsInStep());
  }));
}

/// A group of waves takes all columns at once, so it has one vector of sums for each tile of rows.
void GpuMainLoop::startSteps(const Turn &turn, int64_t firstWord, ArrayRef<Value> decoded,
                             Sums &sums) {
  Value offset = kernel.emit(activations.startOfGroup(turn));
  for (int64_t word = 0; word < laneCount(decoded.front().getType()); word += wordsInStep())
    for (auto [rowTile, sum] : llvm::enumerate(sums))
      sum = MatrixStartOp::create(b, weightsOfStep(decoded, rowTile, word), kernel.shared, offset,
                                  activations.displacementOf(firstWord + word), sum,
                                  work.blocking.instruction->name);
}

void GpuMainLoop::runSteps(const Turn &turn, int64_t firstWord, ArrayRef<Value> decoded,
                           Sums &sums) {
  constexpr int64_t kPieceWords = ActivationSource::kPieceWords;
  int64_t columnTiles = work.columnTiles(), rowTiles = std::ssize(sums) / columnTiles;
  int64_t readWords = llvm::alignTo(wordsInStep(), kPieceWords);
  for (int64_t first = 0; first < laneCount(decoded.front().getType()); first += readWords) {
    for (int64_t columnTile = 0; columnTile < columnTiles; ++columnTile) {
      Value staged = activations.read(turn, columnTile, (firstWord + first) / kPieceWords,
                                      readWords / kPieceWords);
      for (int64_t word = 0; word < readWords; word += wordsInStep()) {
        for (int64_t rowTile = 0; rowTile < rowTiles; ++rowTile) {
          Value &sum = sums[rowTile * columnTiles + columnTile];
          sum = multiply(weightsOfStep(decoded, rowTile, first + word),
                         b.slice(staged, word, wordsInStep()), sum);
        }
      }
    }
  }
}

GpuMainLoop::Sums GpuMainLoop::emitTurn(const Turn &turn, Sums sums) {
  bool grouped = work.blocking.grouped();
  activations.acquire(turn);
  IndexExpr tile =
      kernel.clampBelow(turn.ofOutputs * work.tilesInTurn() + work.tileInTurn(), work.plan.tiles());
  Indices rows = work.rowsOf(turn);
  // A wave that keeps the matrix unit until its steps end leaves the lanes to its partner's decode.
  bool alternates = !kernel.machine.multipliesOnLanes && !grouped && work.product.isStaged();

  // A few weights at a time, so that decoding and multiplying overlap.
  int64_t count = std::max(work.plan.lanes(), work.unit.depth);
  for (int64_t first = 0; first < work.plan.tileSize(); first += count) {
    SmallVector<Value> decoded = weights.decode(turn.batch, rows, tile, first, count);
    int64_t firstWord = first * work.elementBytes() / 4;
    if (alternates)
      PriorityOp::create(b, /*raised=*/true);
    if (grouped)
      startSteps(turn, firstWord, decoded, sums);
    else
      runSteps(turn, firstWord, decoded, sums);
    if (alternates)
      PriorityOp::create(b, /*raised=*/false);
  }
  if (grouped)
    for (Value &sum : sums)
      sum = MatrixWaitOp::create(b, sum);
  activations.release(turn);
  return sums;
}

/// `carried` has the totals, and then perhaps what each one's last rounding lost (Kahan's sum).
GpuMainLoop::Sums GpuMainLoop::addCompensated(const Sums &terms, ValueRange carried) {
  Sums totals, losses;
  bool hasLosses = carried.size() > terms.size();
  for (auto [position, term] : llvm::enumerate(terms)) {
    Value owed = hasLosses ? b.binary<arith::AddFOp>(term, carried[terms.size() + position]) : term;
    totals.push_back(b.binary<arith::AddFOp>(carried[position], owed));
    if (hasLosses)
      losses.push_back(
          b.binary<arith::SubFOp>(owed, b.binary<arith::SubFOp>(totals.back(), carried[position])));
  }
  totals.append(losses);
  return totals;
}

SmallVector<Value> GpuMainLoop::emit(const Turn &first, const IndexExpr &count) {
  int64_t together = work.blocking.grouped() ? work.columnTiles() : 1,
          lanes = work.unit.sumsPerLane;
  Sums zeros(work.sumTiles() / together,
             b.real(Builder::withLanes(b.getF32Type(), lanes * together), 0));

  // A long sum starts afresh in each turn, and a very long one also makes up for its roundings.
  int64_t turns = work.turns(), longest = longestChain(work.product.operandType());
  bool sumsByTurn = turns * work.plan.tileSize() / work.unit.depth > longest;
  Sums initial(zeros.size() * (turns > longest ? 2 : 1), zeros.front());

  Value begin = kernel.emit(0), end = kernel.emit(count);
  Sums sums = kernel.loop(begin, end, 1, initial, [&](Value counter, ValueRange carried) {
    Turn turn = work.after(first, kernel.bindCounter(counter, turns));
    return sumsByTurn ? addCompensated(emitTurn(turn, zeros), carried) : emitTurn(turn, carried);
  });
  sums.front().getDefiningOp()->setAttr(kPrefetchAttribute, b.getUnitAttr());
  return llvm::map_to_vector(llvm::seq(work.sumTiles()), [&](int64_t tile) {
    return b.slice(sums[tile / together], tile % together * lanes, lanes);
  });
}

} // namespace fly
