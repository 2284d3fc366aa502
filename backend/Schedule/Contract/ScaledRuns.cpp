#include "Schedule/Contract/ScaledRuns.h"

#include "Decode/WeightEmitter.h"

namespace fly {

bool ScaledRuns::suits(Product &product, const TermPlan &plan, const Blocking &blocking) {
  const MatrixUnit &unit = blocking.unit;
  if (!blocking.instruction || blocking.columns > unit.laneStep || !unit.lanesShareRows ||
      blocking.grouped() || product.narrowing || product.isStaged())
    return false;
  DecodeEmitter probe = product.probe(plan);
  bool gains = false;
  for (Factor weight : product.weights) {
    WeightEmitter emitter(probe, weight.narrow);
    gains |= !emitter.decodesPairs() || emitter.hasLongScale();
    if (!emitter.factor())
      return false;
  }
  return gains;
}

Value ScaledRuns::multiply(ArrayRef<Value> rows, Value own) {
  unsigned words = work.unit.depth / 2;
  Value sums = b.zeros(Builder::withLanes(b.getF32Type(), work.unit.sumsPerLane));
  for (unsigned first = 0; first < laneCount(own.getType()); first += words) {
    auto step = llvm::map_to_vector(rows, [&](Value row) { return b.slice(row, first, words); });
    sums = MatrixStepOp::create(b, b.concatenate(step), b.slice(own, first, words), sums,
                                work.blocking.instruction->name, ValueRange());
  }
  return sums;
}

void ScaledRuns::addTile(const Turn &turn, const IndexExpr &tile, MutableArrayRef<Value> sums) {
  constexpr int64_t kTermsInPiece = ActivationSource::kPieceBytes / 2;
  const MatrixUnit &unit = work.unit;
  unsigned lanes = work.plan.lanes();
  Value isOwn =
      b.compare(Builder::Predicate::eq, work.kernel.emit(work.line.floorDiv(unit.laneStep)),
                work.kernel.emit(work.slot));
  for (int64_t first = 0; first < work.plan.tileSize(); first += lanes) {
    Value staged = activations.read(turn, 0, first / kTermsInPiece, lanes / kTermsInPiece);
    Value own = b.select(isOwn, staged, b.zeros(staged.getType()));
    SmallVector<WeightEmitter::Factored> rows;
    for (Factor weight : work.product.weights) {
      for (const IndexExpr &row : work.rowsOf(turn)) {
        DecodeEmitter prologue =
            work.product.weightsAt({turn.batch, row}, work.plan.termsAt(tile, first, lanes), lanes);
        rows.push_back(WeightEmitter(prologue, weight.narrow).emitFactored());
      }
    }
    // Without an offset, nothing reads these.
    Value ones = b.integer(own.getType(), bitsOf(1, b.getBF16Type()) * kBothHalves);
    Value plain = multiply(SmallVector<Value>(unit.rowsPerLine, ones), own);
    for (auto [rowTile, totals] : llvm::enumerate(sums)) {
      auto ofLane = ArrayRef(rows).slice(rowTile * unit.rowsPerLine, unit.rowsPerLine);
      Value run = multiply(llvm::map_to_vector(ofLane, [](auto each) { return each.codes; }), own);
      totals = forEachSum([&](unsigned at) {
        const WeightEmitter::Factored &weights = ofLane[at / work.sumsInRow()];
        Value total = math::FmaOp::create(b, b.lane(run, at), weights.scale, b.lane(totals, at));
        return weights.offset ? math::FmaOp::create(b, b.lane(plain, at), weights.offset, total)
                              : total;
      });
    }
  }
}

Value ScaledRuns::addSlots(Value sums) {
  return forEachSum([&](unsigned at) {
    Value sum = b.lane(sums, at);
    for (int64_t mask = 1; mask < work.unit.slots; mask *= 2)
      sum = b.plus(sum, b.bitcast(ShuffleXorOp::create(b, b.asBits(sum), mask), b.getF32Type()));
    return sum;
  });
}

Value ScaledRuns::forEachSum(function_ref<Value(unsigned)> sumAt) {
  return b.fromLanes(llvm::map_to_vector(llvm::seq(work.unit.sumsPerLane), [&](unsigned at) {
    return at % work.sumsInRow() < work.blocking.columns ? sumAt(at) : b.real(b.getF32Type(), 0);
  }));
}

} // namespace fly
