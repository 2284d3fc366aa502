#include "Schedule/Contract/Epilogue.h"

#include "Analysis/Dependence.h"
#include "Schedule/Accesses.h"

namespace fly {

Value addLanes(Builder &b, Value vector) {
  for (unsigned half = laneCount(vector.getType()) / 2; half > 0; half /= 2) {
    Value front = b.slice(vector, 0, half);
    vector = b.binary<arith::AddFOp>(front, b.slice(vector, half, half));
  }
  return vector;
}

/// `sums` are `f32` or `f64`.
Epilogue::Sums Epilogue::addTerms(const Place &place, const TileSpace &terms, const Sums &sums) {
  Type type = Builder::withLanes(sums.front().getType(), terms.lanes);
  auto widened = [&](Value lanes) -> Value {
    return lanes.getType() == type ? lanes : arith::ExtFOp::create(b, type, lanes);
  };
  Value begin = kernel.emit(0), end = kernel.emit(terms.tileCount());
  Sums zeros(sums.size(), b.real(type, 0));
  Sums added = kernel.loop(begin, end, 1, zeros, [&](Value tile, ValueRange carried) {
    Sums next(carried);
    for (const Run &run : terms.runsOf(kernel.bindCounter(tile, terms.tileCount()))) {
      Value activation = widened(
          product.emitActivations(product.activation.wide, place, run.front(), terms.lanes));
      for (auto [sum, factor] : llvm::zip_equal(next, product.weights)) {
        Value weight = widened(b.broadcast(
            product.weightsAt(place, run.front(), terms.lanes).emit(factor.wide), terms.lanes));
        sum = b.binary<arith::AddFOp>(sum, b.binary<arith::MulFOp>(activation, weight));
      }
    }
    return next;
  });
  for (auto [total, sum] : llvm::zip_equal(added, sums))
    total = b.binary<arith::AddFOp>(sum, addLanes(b, total));
  return added;
}

Epilogue::Sums Epilogue::confirm(const Place &place, const Sums &sums) {
  using Predicate = arith::CmpFPredicate;
  Type f32 = b.getF32Type();
  Value doubted = b.integer(b.getI1Type(), 0);
  for (Value sum : sums) {
    Value size = math::AbsFOp::create(b, sum);
    doubted = b.bitOr(b.compare(Predicate::UEQ, size, b.real(f32, INFINITY)), doubted);
    if (doubt->smallest == 0)
      continue;
    Value isSmall = b.compare(Predicate::OLT, size, b.real(f32, doubt->smallest));
    doubted = b.bitOr(b.bitAnd(isSmall, b.compare(Predicate::ONE, size, b.real(f32, 0))), doubted);
  }
  return b.valuesIf(doubted, sums, [&] {
    IndexEmitter::Scope scope(kernel.indices);
    Sums exact = addTerms(place, doubt->terms.whole, Sums(sums.size(), b.real(b.getF64Type(), 0)));
    if (doubt->terms.ragged)
      exact = addTerms(place, *doubt->terms.ragged, exact);
    for (Value &sum : exact)
      sum = arith::TruncFOp::create(b, f32, sum);
    return exact;
  });
}

DecodeEmitter &Epilogue::outputAt(const Place &place) {
  return outputs.emplace_back(kernel, 1, product.op.getEpilogue(),
                              inEveryLane({place.batch, place.column, place.row}));
}

DecodeEmitter &Epilogue::readAhead(const Place &place) {
  DecodeEmitter &output = outputAt({place.batch, kernel.clampBelow(place.row, product.rows),
                                    kernel.clampBelow(place.column, product.columns)});
  Block &body = product.op.getEpilogue().front();
  SmallVector<Value> data(product.op.getAccumulators());
  llvm::append_range(data, body.getOps<LoadOp>());
  DenseSet<Value> late = dependentsOf(body, data);
  for (LoadOp load : body.getOps<LoadOp>())
    if (!late.contains(load.getOffset()))
      output.emit(load);
  return output;
}

void Epilogue::emit(const Place &place, function_ref<Value(int64_t)> sumOf, DecodeEmitter *ahead) {
  Value row = kernel.emit(place.row), column = kernel.emit(place.column);
  Value exists =
      b.bitAnd(kernel.isBelow(row, product.rows), kernel.isBelow(column, product.columns));
  kernel.ifThen(exists, [&] {
    Place inside = {place.batch, kernel.bindCounter(row, product.rows),
                    kernel.bindCounter(column, product.columns)};
    Sums sums =
        llvm::to_vector_of<Value>(llvm::map_range(llvm::seq(product.accumulators()), sumOf));
    if (plan.tiling.ragged)
      sums = addTerms(inside, *plan.tiling.ragged, sums);
    if (doubt)
      sums = confirm(inside, sums);

    DecodeEmitter &output = ahead ? *ahead : outputAt(inside);
    for (auto [accumulator, sum] : llvm::zip_equal(product.op.getAccumulators(), sums))
      output.define(accumulator, sum);
    for (StoreOp store : product.op.getEpilogue().getOps<StoreOp>())
      output.emitStore(store);
  });
}

} // namespace fly
