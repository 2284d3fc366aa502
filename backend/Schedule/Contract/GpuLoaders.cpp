#include "Schedule/Contract/GpuLoaders.h"

#include "Decode/Subnormals.h"
#include "Decode/WeightEmitter.h"

namespace fly {
namespace {

int64_t piecesInTileOf(const GpuDivision &work) {
  return work.tileBytes() / ActivationSource::kPieceBytes;
}

/// The terms that share a scale of an instruction that `isScaled`, and E8M0's 1.
constexpr int64_t kScaledTerms = 32, kUnitScales = 0x7F7F7F7F;

/// A byte for each step of a tile.
Value wordOfScales(Builder &b, const TermPlan &plan, const IndexExpr &tile,
                   function_ref<Value(const LaneIndex &term)> exponentAt) {
  Value word = b.zeros(b.getI32Type());
  for (int64_t step = 0; step * kScaledTerms < plan.tileSize(); ++step) {
    Value byte = exponentAt(plan.termsAt(tile, step * kScaledTerms, 1));
    word = b.bitOr(b.shiftLeft(b.resize(byte, 32), 8 * step), word);
  }
  return word;
}

/// The slot whose terms a lane brings as one half of a step's 8-bit operand, and which of them.
std::pair<IndexExpr, IndexExpr> halfAcrossSlots(const GpuDivision &work, int64_t half) {
  return {work.termWave * work.unit.slots + work.slot.floorDiv(2) + 2 * half, work.slot.mod(2)};
}

Value narrowWords(Product &product, const TermPlan &plan, const Place &place, const IndexExpr &tile,
                  const IndexExpr &first, int64_t lanes) {
  Builder &b = product.kernel.b;
  const NarrowWords &operand = product.narrowing->activation;
  int64_t run = product.narrowing->stagesExponents() ? kScaledTerms : lanes;
  SmallVector<Value> parts;
  for (int64_t term = 0; term < lanes; term += run) {
    Value words =
        product.withActivations(place, plan.termsAt(tile, first + term, run), run,
                                [&](DecodeEmitter &terms) { return operand.emit(terms); });
    parts.push_back(b.slice(words, 0, product.stagedBytes(run) / 4));
  }
  if (product.narrowing->stagesExponents()) {
    Value scales = wordOfScales(b, plan, tile, [&](const LaneIndex &term) {
      return product.emitActivations(operand.factor.exponent, place, term, 1);
    });
    parts.push_back(b.slice(scales, 0, ActivationSource::kPieceWords));
  }
  return b.concatenate(parts);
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

int64_t stagedRun(const Product &product, const TermPlan &plan) {
  if (product.narrowing && product.narrowing->stagesExponents())
    return plan.tileSize();
  int64_t least = product.activationBits() < 8
                      ? kScaledTerms
                      : 8 * ActivationSource::kPieceBytes / product.activationBits();
  return std::max<int64_t>(least, plan.order.size());
}

Value activationWords(Product &product, const TermPlan &plan, const Place &place,
                      const IndexExpr &tile, const IndexExpr &first, int64_t lanes) {
  ScheduledKernel &kernel = product.kernel;
  Builder &b = kernel.b;
  IndexExpr read = kernel.clampBelow(tile, plan.tiles());
  Value words =
      product.narrowing
          ? narrowWords(product, plan, place, read, first, lanes)
          : b.regroup(b.asBits(product.emitActivations(product.activation.narrow, place,
                                                       plan.termsAt(read, first, lanes), lanes)),
                      32);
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
  int64_t lanes = stagedRun(work.product, plan), pieces = piecesInTile * lanes / plan.tileSize();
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

Value ActivationSource::readPiece(const Turn &turn, int64_t columnTile, const IndexExpr &tile,
                                  const IndexExpr &piece, unsigned words) const {
  Builder &b = work.kernel.b;
  IndexExpr column = work.line.mod(std::min<int64_t>(work.unit.columns, work.blocking.columns)) +
                     columnTile * work.unit.columns;
  IndexExpr offset = stagedAt(turn, tile, piece, column);
  return ReadOp::create(b, Builder::withLanes(b.getI32Type(), words), work.kernel.shared,
                        work.kernel.emit(offset.withoutConstant()), offset.getConstant(),
                        kPieceBytes);
}

Value ActivationSource::read(const Turn &turn, int64_t columnTile, int64_t firstPiece,
                             int64_t pieces) const {
  const std::optional<Narrowing> &narrowing = work.product.narrowing;
  bool crosses = narrowing && narrowing->crossesSlots() && work.product.activationBits() == 8;
  SmallVector<Value> parts;
  for (int64_t piece = firstPiece; piece < firstPiece + pieces; ++piece) {
    auto [tile, half] = crosses ? halfAcrossSlots(work, piece % 2)
                                : std::pair(work.tileInTurn(), IndexExpr(piece % 2));
    parts.push_back(readPiece(turn, columnTile, tile, half + (piece - piece % 2), kPieceWords));
  }
  return work.kernel.b.concatenate(parts);
}

Value ActivationSource::readScales(const Turn &turn, int64_t columnTile) const {
  Builder &b = work.kernel.b;
  return work.product.narrowing->stagesExponents()
             ? readPiece(turn, columnTile, work.tileInTurn(), piecesInTile - 1, 1)
             : b.integer(b.getI32Type(), kUnitScales);
}

WeightLoader::WeightLoader(const GpuDivision &work) : work(work) {
  if (work.product.narrowing)
    return;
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

Value WeightLoader::decodeRun(size_t accumulator, const Place &place, const LaneIndex &terms,
                              unsigned lanes) {
  DecodeEmitter prologue = work.product.weightsAt(place, terms, lanes);
  if (work.product.narrowing)
    return work.product.narrowing->weights[accumulator].emit(prologue);
  WeightEmitter emitter(prologue, weights[accumulator]);
  Value words = emitter.emitWords();
  overflows |= emitter.mayOverflow();
  return words;
}

SmallVector<Value> WeightLoader::decode(const Turn &turn, const Indices &rows,
                                        const IndexExpr &tile, int64_t first, int64_t count) {
  const TermPlan &plan = work.plan;
  const std::optional<Narrowing> &narrowing = work.product.narrowing;
  bool crosses = narrowing && narrowing->crossesSlots() && work.product.weightBits() == 8;
  unsigned lanes = crosses ? kScaledTerms / 2 : plan.lanes();
  SmallVector<LaneIndex> terms;
  for (int64_t term = first; term < first + count; term += lanes) {
    if (!crosses) {
      terms.push_back(plan.termsAt(tile, term, lanes));
      continue;
    }
    auto [inTurn, half] = halfAcrossSlots(work, term / lanes % 2);
    IndexExpr other =
        work.kernel.clampBelow(turn.ofOutputs * work.tilesInTurn() + inTurn, plan.tiles());
    terms.push_back(plan.termsAt(other, half * lanes + (term - term % kScaledTerms), lanes));
  }
  SmallVector<Value> decoded;
  for (size_t accumulator = 0; accumulator < work.product.weights.size(); ++accumulator)
    for (const IndexExpr &row : rows)
      decoded.push_back(
          work.kernel.b.concatenate(llvm::map_to_vector(terms, [&](const LaneIndex &run) {
            return decodeRun(accumulator, {turn.batch, row}, run, lanes);
          })));
  return decoded;
}

SmallVector<Value> WeightLoader::readScales(const Turn &turn, const Indices &rows,
                                            const IndexExpr &tile) {
  Builder &b = work.kernel.b;
  SmallVector<Value> words;
  for (const NarrowWords &weight : work.product.narrowing->weights)
    for (const IndexExpr &row : rows)
      words.push_back(!weight.factor.exponent
                          ? b.integer(b.getI32Type(), kUnitScales)
                          : wordOfScales(b, work.plan, tile, [&](const LaneIndex &term) {
                              return work.product.weightsAt({turn.batch, row}, term, 1)
                                  .emit(weight.factor.exponent);
                            }));
  return words;
}

} // namespace fly
