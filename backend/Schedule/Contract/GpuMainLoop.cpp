#include "Schedule/Contract/GpuMainLoop.h"

#include "Schedule/Contract/ScaledRuns.h"
#include "Transforms/Transforms.h"

namespace fly {

Value GpuMainLoop::multiply(Value weightWords, Value activationWords, Value sums, ValueRange scales,
                            int64_t step) {
  if (const MatrixInstruction *instruction = work.blocking.instruction)
    return MatrixStepOp::create(b, weightWords, activationWords, sums, instruction->name, scales,
                                scales.empty() ? 0 : step);
  if (const std::optional<Narrowing> &narrowing = work.product.narrowing) {
    auto rangeOf = [](const NarrowWords &operand) {
      return operand.element.isUnsignedInteger() ? std::array<int64_t, 2>{0, 255}
                                                 : std::array<int64_t, 2>{-128, 127};
    };
    return DotOp::create(b, b.regroup(weightWords, 8), b.regroup(activationWords, 8), sums,
                         rangeOf(narrowing->weights.front()), rangeOf(narrowing->activation));
  }
  if (work.product.weightBits() == 16)
    return DotPairOp::create(b, weightWords, activationWords, sums, work.product.operandType());
  return math::FmaOp::create(b, b.bitcast(weightWords, b.getF32Type()),
                             b.bitcast(activationWords, b.getF32Type()), sums);
}

/// Tiles of rows are counted through all accumulators.
Value GpuMainLoop::weightsOfStep(const Decoded &decoded, int64_t rowTile, int64_t term) {
  int64_t rows = work.unit.rowsPerLine, bits = work.product.weightBits();
  return b.concatenate(
      llvm::map_to_vector(ArrayRef(decoded.words).slice(rowTile * rows, rows), [&](Value row) {
        return b.slice(row, term * bits / 32, work.unit.depth * bits / 32);
      }));
}

/// A group of waves takes as many columns at once as it has sums for.
Value GpuMainLoop::startStep(const Turn &turn, const Decoded &decoded, int64_t term,
                             int64_t rowTile, int64_t firstColumn, Value sums) {
  int64_t word = work.product.stagedBytes(decoded.first + term) / 4;
  return MatrixStartOp::create(b, weightsOfStep(decoded, rowTile, term), kernel.shared,
                               kernel.emit(activations.startOfGroup(turn)),
                               activations.displacementOf(word) + firstColumn * work.unit.slots * 4,
                               sums, work.blocking.instruction->name,
                               b.getI32IntegerAttr(static_cast<int32_t>(work.blocking.columns)));
}

void GpuMainLoop::runSteps(const Turn &turn, const Decoded &decoded, Sums &sums) {
  constexpr int64_t kPieceBytes = ActivationSource::kPieceBytes;
  const Product &product = work.product;
  int64_t columnTiles = work.columnTiles(), rowTiles = std::ssize(sums) / columnTiles,
          depth = work.unit.depth;
  int64_t read = depth * llvm::divideCeilSigned(kPieceBytes, product.stagedBytes(depth));
  for (int64_t first = 0; first < decoded.count; first += read) {
    for (int64_t columnTile = 0; columnTile < columnTiles; ++columnTile) {
      Value staged = activations.read(turn, columnTile,
                                      product.stagedBytes(decoded.first + first) / kPieceBytes,
                                      product.stagedBytes(read) / kPieceBytes);
      Value scales = decoded.scales.empty() ? Value() : activations.readScales(turn, columnTile);
      for (int64_t term = 0; term < read; term += depth) {
        for (int64_t rowTile = 0; rowTile < rowTiles; ++rowTile) {
          Value &sum = sums[rowTile * columnTiles + columnTile];
          sum = multiply(
              weightsOfStep(decoded, rowTile, first + term),
              b.slice(staged, product.stagedBytes(term) / 4, depth * product.activationBits() / 32),
              sum,
              scales ? SmallVector<Value>{decoded.scales[rowTile], scales} : SmallVector<Value>(),
              (decoded.first + first + term) / depth);
        }
      }
    }
  }
}

/// A few, so that decoding and multiplying overlap.
int64_t GpuMainLoop::termsAtOnce() const {
  return std::max<int64_t>(
      {work.plan.lanes(), work.unit.depth, work.product.narrowing ? kTermPiece : 1});
}

IndexExpr GpuMainLoop::tileOf(const Turn &turn) const {
  return kernel.clampBelow(turn.ofOutputs * work.tilesInTurn() + work.tileInTurn(),
                           work.plan.tiles());
}

/// For a group of waves that promotes its sums. Each total is one pass, so that the instruction's
/// own sums take few registers, and a block can have more outputs for the same reads.
GpuMainLoop::Sums GpuMainLoop::emitTurnInPasses(const Turn &turn, Sums totals) {
  activations.acquire(turn);
  IndexExpr tile = tileOf(turn);
  Indices rows = work.rowsOf(turn);
  int64_t count = termsAtOnce(), columns = work.blocking.columnsInPass(),
          passes = work.blocking.columns / columns;
  SmallVector<Decoded, 2> decoded;
  for (int64_t first = 0; first < work.plan.tileSize(); first += count)
    decoded.push_back({first, count, weights.decode(turn, rows, tile, first, count), {}});
  for (int64_t rowTile = 0; rowTile < work.rowTiles(); ++rowTile) {
    Value scales = scalesOfSums(turn, rowTile);
    for (int64_t pass = 0; pass < passes; ++pass) {
      Value &total = totals[rowTile * passes + pass];
      auto addPass = [&] {
        IndexEmitter::Scope scope(kernel.indices);
        Value sums = b.zeros(Builder::shapedLike(work.product.narrowing->sumType(), total));
        for (const Decoded &some : decoded)
          for (int64_t term = 0; term < count; term += work.unit.depth)
            sums = startStep(turn, some, term, rowTile, pass * columns, sums);
        sums = MatrixWaitOp::create(b, sums);
        if (&total == &totals.back())
          activations.release(turn);
        return SmallVector<Value>{promote(sums, scales, total)};
      };
      // In one stretch of code, the assembler would start a pass before it ends the last.
      Value limit = kernel.emit(work.turnsOfBlock + rowTile * passes + pass + 1);
      total = (totals.size() == 1
                   ? addPass()
                   : b.valuesIf(isBelowUnseen(b, kernel.emit(turn.ofBlock), limit), total, addPass))
                  .front();
    }
  }
  return totals;
}

GpuMainLoop::Sums GpuMainLoop::emitTurn(const Turn &turn, Sums sums) {
  bool grouped = work.blocking.grouped();
  activations.acquire(turn);
  IndexExpr tile = tileOf(turn);
  if (work.blocking.scalesRuns) {
    ScaledRuns(work, activations).addTile(turn, tile, sums);
    return sums;
  }
  Indices rows = work.rowsOf(turn);
  // A wave that keeps the matrix unit until its steps end leaves the lanes to its partner's decode.
  bool alternates = !kernel.machine.multipliesOnLanes && !grouped && work.product.isStaged();

  const std::optional<Narrowing> &narrowing = work.product.narrowing;
  SmallVector<Value> scales = narrowing && narrowing->isScaled
                                  ? weights.readScales(turn, rows, tile)
                                  : SmallVector<Value>();

  int64_t count = termsAtOnce();
  for (int64_t first = 0; first < work.plan.tileSize(); first += count) {
    Decoded decoded = {first, count, weights.decode(turn, rows, tile, first, count), scales};
    if (alternates)
      PriorityOp::create(b, /*raised=*/true);
    if (grouped)
      for (int64_t term = 0; term < count; term += work.unit.depth)
        for (auto [rowTile, sum] : llvm::enumerate(sums))
          sum = startStep(turn, decoded, term, static_cast<int64_t>(rowTile), 0, sum);
    else
      runSteps(turn, decoded, sums);
    if (alternates)
      PriorityOp::create(b, /*raised=*/false);
  }
  if (grouped)
    for (Value &sum : sums)
      sum = MatrixWaitOp::create(b, sum);
  // LLVM takes this instruction to be free to move, and would put it off until the next turn's end.
  if (!scales.empty())
    for (Value sum : sums)
      AwaitOp::create(b, b.asBits(b.lane(sum, 0)));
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

/// Of one tile of a lane's sums in a turn. Null if they are all 1.
Value GpuMainLoop::scalesOfSums(const Turn &turn, int64_t rowTile) {
  const MatrixUnit &unit = work.unit;
  Product &product = work.product;
  IndexExpr inTurn = work.blocking.instruction ? work.termWave * unit.slots : work.tileInTurn();
  LaneIndex term = work.plan.termsAt(
      kernel.clampBelow(turn.ofOutputs * work.tilesInTurn() + inTurn, work.plan.tiles()), 0, 1);
  Value one = b.real(b.getF32Type(), 1);
  auto bySum = llvm::map_to_vector(llvm::seq<int64_t>(unit.sumsPerLane), [&](int64_t sum) {
    auto [accumulator, row] =
        std::div(rowTile * unit.rowsPerLine + sum / work.sumsInRow(), work.rowsInLane());
    Value scale = product.narrowing->weights[accumulator].factor.scale;
    Place place = {turn.batch, work.rowsOf(turn, work.placeOfSum(sum).first)[row]};
    return scale ? product.weightsAt(place, term, 1).emit(scale) : one;
  });
  Value scales = llvm::count(bySum, one) == unit.sumsPerLane ? Value() : b.fromLanes(bySum);
  // Of the activations' scale, only a constant is left to the sums.
  if (Value constant = product.narrowing->activation.factor.scale) {
    Value number = b.constant(b.getF32Type(), *constantBits(constant));
    return scales ? b.binary<arith::MulFOp>(scales, number) : number;
  }
  return scales;
}

/// A narrow instruction's sums as scaled `f32`, and added to a total if there is one.
Value GpuMainLoop::promote(Value sums, Value scales, Value total) {
  if (getElementTypeOrSelf(sums).isInteger())
    sums = arith::SIToFPOp::create(b, Builder::shapedLike(b.getF32Type(), sums), sums);
  if (!scales)
    return total ? b.plus(total, sums) : sums;
  Value spread = b.concatenate(
      SmallVector<Value>(laneCount(sums.getType()) / laneCount(scales.getType()), scales));
  return total ? math::FmaOp::create(b, sums, spread, total)
               : b.binary<arith::MulFOp>(sums, spread);
}

GpuMainLoop::Sums GpuMainLoop::promoteAll(const Turn &turn, Sums sums, ValueRange totals) {
  int64_t inRowTile = std::ssize(sums) / work.rowTiles();
  for (int64_t rowTile = 0; rowTile < work.rowTiles(); ++rowTile) {
    Value scales = scalesOfSums(turn, rowTile);
    for (int64_t at = rowTile * inRowTile; at < (rowTile + 1) * inRowTile; ++at)
      sums[at] = promote(sums[at], scales, totals.empty() ? Value() : totals[at]);
  }
  return sums;
}

SmallVector<Value> GpuMainLoop::emit(const Turn &first, const IndexExpr &count) {
  const Product &product = work.product;
  const std::optional<Narrowing> &narrowing = product.narrowing;
  // A long sum starts afresh in each turn, and a very long one also makes up for its roundings.
  int64_t turns = work.turns(), longest = longestChain(product.operandType());
  bool sumsByTurn = narrowing ? narrowing->promotesByTurn
                              : turns * work.plan.tileSize() / work.unit.depth > longest;
  bool compensates = sumsByTurn && turns > longest;
  bool inPasses = narrowing && sumsByTurn && !compensates && work.blocking.grouped();

  int64_t together = inPasses                  ? work.blocking.columnsInPass() / work.unit.columns
                     : work.blocking.grouped() ? work.columnTiles()
                                               : 1,
          lanes = work.unit.sumsPerLane;
  auto zerosOf = [&](Type type) { return b.zeros(Builder::withLanes(type, lanes * together)); };
  Sums zeros(work.sumTiles() / together,
             zerosOf(narrowing ? narrowing->sumType() : product.sumType()));
  Sums initial(zeros.size() * (compensates ? 2 : 1),
               sumsByTurn ? zerosOf(product.sumType()) : zeros.front());

  Value begin = kernel.emit(0), end = kernel.emit(count);
  Sums sums = kernel.loop(begin, end, 1, initial, [&](Value counter, ValueRange carried) {
    Turn turn = work.after(first, kernel.bindCounter(counter, turns));
    if (!sumsByTurn)
      return emitTurn(turn, carried);
    if (inPasses)
      return emitTurnInPasses(turn, carried);
    Sums own = emitTurn(turn, zeros);
    if (narrowing && !compensates)
      return promoteAll(turn, own, carried);
    return addCompensated(narrowing ? promoteAll(turn, own) : own, carried);
  });
  sums.front().getDefiningOp()->setAttr(kPrefetchAttribute, b.getUnitAttr());
  if (narrowing && !sumsByTurn && !product.isExact())
    sums = promoteAll(first, sums);
  return llvm::map_to_vector(llvm::seq(work.sumTiles()), [&](int64_t tile) {
    Value own = b.slice(sums[tile / together], tile % together * lanes, lanes);
    return work.blocking.scalesRuns ? ScaledRuns(work, activations).addSlots(own) : own;
  });
}

} // namespace fly
