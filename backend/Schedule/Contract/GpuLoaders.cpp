#include "Schedule/Contract/GpuLoaders.h"

#include "Decode/Subnormals.h"
#include "Decode/WeightEmitter.h"

namespace fly {
namespace {

int64_t piecesInTileOf(const GpuDivision &work) {
  return work.plan.tileSize() * work.elementBytes() / ActivationSource::kPieceBytes;
}

/// It spreads the pieces that neighbouring threads write over the banks.
int64_t paddingOf(const GpuDivision &work) {
  constexpr int64_t kBankRowBytes = 128;
  uint64_t neighbours =
      piecesInTileOf(work) * (work.blocking.grouped() ? work.blocking.termWaves : 1);
  return std::max<int64_t>(kBankRowBytes / llvm::bit_ceil(neighbours),
                           ActivationSource::kPieceBytes);
}

} // namespace

Value activationWords(Product &product, const TermPlan &plan, const Place &place,
                      const IndexExpr &tile, const IndexExpr &first, int64_t lanes) {
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  LaneIndex terms = plan.termsAt(kernel.clampBelow(tile, plan.tiles()), first, lanes);
  Value words = b.regroup(
      b.asBits(product.emitActivations(product.activation.narrow, place, terms, lanes)), 32);
  if (tile.isBelow(plan.tiles()))
    return words;
  return b.select(kernel.isBelow(kernel.emit(tile), plan.tiles()), words,
                  b.integer(words.getType(), 0));
}

ActivationSource::ActivationSource(const GpuDivision &work, int64_t padding)
    : work(work), piecesInTile(piecesInTileOf(work)),
      pieceStride(work.blocking.columns * work.unit.slots * kPieceBytes + padding),
      turnBytes(work.blocking.termWaves * piecesInTile * pieceStride) {}

IndexExpr placeInPiece(const MatrixUnit &unit, int64_t columns, const IndexExpr &column,
                       const IndexExpr &slot) {
  return unit.lanesShareRows ? column * unit.slots + slot : slot * columns + column;
}

IndexExpr ActivationSource::stagedAt(const Turn &turn, const IndexExpr &tile,
                                     const IndexExpr &piece, const IndexExpr &column) const {
  int64_t slots = work.unit.slots;
  return startOf(turn) + (tile.floorDiv(slots) * piecesInTile + piece) * pieceStride +
         placeInPiece(work.unit, work.blocking.columns, column, tile.mod(slots)) *
             (work.blocking.grouped() ? 4 : kPieceBytes);
}

IndexExpr ActivationSource::startOfGroup(const Turn &turn) const {
  return stagedAt(turn, work.termWave * work.unit.slots, 0, 0);
}

int64_t ActivationSource::displacementOf(int64_t word) const {
  return word / kPieceWords * pieceStride +
         word % kPieceWords * work.blocking.columns * work.unit.slots * 4;
}

ActivationLoader::ActivationLoader(const GpuDivision &work)
    : ActivationSource(work, paddingOf(work)) {}

void ActivationLoader::acquire(const Turn &turn) const {
  ScheduledKernel &kernel = work.kernel;
  Builder &b = kernel.b;
  const TermPlan &plan = work.plan;
  int64_t lanes = std::max<int64_t>(kPieceBytes / work.elementBytes(), plan.order.size());
  int64_t pieces = lanes * work.elementBytes() / kPieceBytes;
  Indices shape = {work.blocking.columns, work.tilesInTurn(), plan.tileSize() / lanes};
  int64_t jobs = product(shape).getConstant();
  for (int64_t first = 0; first < jobs; first += work.threads()) {
    Indices job = delinearize(kernel.clampBelow(work.thread + first, jobs), shape);
    IndexExpr tile = turn.ofOutputs * work.tilesInTurn() + job[1];
    Place place = {turn.batch, 0,
                   kernel.clampBelow(work.cornerOf(turn).column + job[0], work.product.columns)};
    Value words = activationWords(work.product, plan, place, tile, job[2] * lanes, lanes);

    auto write = [&] {
      IndexExpr offset = stagedAt(turn, job[1], job[2] * pieces, job[0]);
      int64_t together = work.blocking.grouped() ? 1 : kPieceWords;
      for (int64_t word = 0; word < pieces * kPieceWords; word += together)
        WriteOp::create(b, b.slice(words, word, together), kernel.shared,
                        kernel.emit(offset.withoutConstant()),
                        offset.getConstant() + displacementOf(word), together * 4);
    };
    if (first + work.threads() <= jobs)
      write();
    else
      kernel.ifThen(kernel.isBelow(kernel.emit(work.thread), jobs - first), write);
  }
  if (work.blocking.grouped())
    MatrixFenceOp::create(b);
  BarrierOp::create(b);
}

Value ActivationSource::read(const Turn &turn, int64_t columnTile, int64_t firstPiece,
                             int64_t pieces) const {
  Builder &b = work.kernel.b;
  IndexExpr column = work.line.mod(std::min<int64_t>(work.unit.columns, work.blocking.columns)) +
                     columnTile * work.unit.columns;
  SmallVector<Value> parts;
  for (int64_t piece = firstPiece; piece < firstPiece + pieces; ++piece) {
    IndexExpr offset = stagedAt(turn, work.tileInTurn(), piece, column);
    parts.push_back(ReadOp::create(b, Builder::withLanes(b.getI32Type(), kPieceWords),
                                   work.kernel.shared, work.kernel.emit(offset.withoutConstant()),
                                   offset.getConstant(), kPieceBytes));
  }
  return b.concatenate(parts);
}

WeightLoader::WeightLoader(const GpuDivision &work) : work(work) {
  DecodeEmitter probe = work.product.probe(work.plan);
  for (Factor factor : work.product.weights) {
    Value weight = factor.narrow;
    auto rounding = weight.getDefiningOp<arith::TruncFOp>();
    bool isCut = rounding && WeightEmitter(probe, weight).cutsSubnormals() &&
                 roundsSubnormals(probe, rounding);
    if (Value guarded = isCut ? nanIfSubnormal(probe, rounding) : Value()) {
      Builder b(rounding);
      weight = arith::TruncFOp::create(b, weight.getType(), guarded);
      overflows = true;
    }
    weights.push_back(weight);
  }
}

SmallVector<Value> WeightLoader::decode(const IndexExpr &batch, const Indices &rows,
                                        const IndexExpr &tile, int64_t first, int64_t count) {
  const TermPlan &plan = work.plan;
  SmallVector<Value> decoded;
  for (Value weight : weights) {
    for (const IndexExpr &row : rows) {
      SmallVector<Value> runs;
      for (int64_t term = first; term < first + count; term += plan.lanes()) {
        DecodeEmitter prologue = work.product.weightsAt(
            {batch, row}, plan.termsAt(tile, term, plan.lanes()), plan.lanes());
        WeightEmitter emitter(prologue, weight);
        runs.push_back(emitter.emitWords());
        overflows |= emitter.mayOverflow();
      }
      decoded.push_back(work.kernel.b.concatenate(runs));
    }
  }
  return decoded;
}

} // namespace fly
