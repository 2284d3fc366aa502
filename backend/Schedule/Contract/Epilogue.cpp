#include "Schedule/Contract/Epilogue.h"

#include "Analysis/Dependence.h"
#include "Decode/WeightEmitter.h"
#include "Schedule/Accesses.h"

namespace fly {
namespace {

constexpr unsigned kSumsInAccess = 4;

/// The splits' sums lie by split, then by accumulator, column and row.
Value splitSumAt(Product &product, const IndexExpr &split, int64_t accumulator,
                 const Place &place) {
  return product.kernel.emit(
      linearize({split, accumulator, place.column, place.row},
                {product.splits(), product.accumulators(), product.columns, product.rows}));
}

void storeSplit(Product &product, const IndexExpr &split, const Place &place,
                ArrayRef<Value> sums) {
  Builder &b = product.kernel.b;
  unsigned lanes = laneCount(sums.front().getType()), together = std::min(lanes, kSumsInAccess);
  for (auto [accumulator, sum] : llvm::enumerate(sums)) {
    Value offset = splitSumAt(product, split, static_cast<int64_t>(accumulator), place);
    for (unsigned first = 0; first < lanes; first += together)
      WriteOp::create(b, b.slice(b.asBits(sum), first, together), product.splitSums(), offset,
                      first * kSumBytes, together * kSumBytes);
  }
}

} // namespace

Value addLanes(Builder &b, Value vector) {
  for (unsigned half = laneCount(vector.getType()) / 2; half > 0; half /= 2) {
    Value front = b.slice(vector, 0, half);
    vector = b.plus(front, b.slice(vector, half, half));
  }
  return vector;
}

/// `sums` are of the product's own type, or `f64`.
Epilogue::Sums Epilogue::addTerms(const Place &place, const TileSpace &terms, const Sums &sums) {
  Type type = Builder::withLanes(sums.front().getType(), terms.lanes);
  auto widened = [&](Value lanes) -> Value {
    return lanes.getType() == type ? lanes : arith::ExtFOp::create(b, type, lanes);
  };
  Value begin = kernel.emit(0), end = kernel.emit(terms.tileCount());
  Sums zeros(sums.size(), b.zeros(type));
  Sums added = kernel.loop(begin, end, 1, zeros, [&](Value tile, ValueRange carried) {
    Sums next(carried);
    for (const Run &run : terms.runsOf(kernel.bindCounter(tile, terms.tileCount()))) {
      Value activation = widened(
          product.emitActivations(product.activation.wide, place, run.front(), terms.lanes));
      for (auto [sum, factor] : llvm::zip_equal(next, product.weights)) {
        Value weight = widened(b.broadcast(
            product.weightsAt(place, run.front(), terms.lanes).emit(factor.wide), terms.lanes));
        sum = b.plus(sum, product.isExact() ? b.mul(activation, weight)
                                            : b.binary<arith::MulFOp>(activation, weight));
      }
    }
    return next;
  });
  for (auto [total, sum] : llvm::zip_equal(added, sums))
    total = b.plus(sum, addLanes(b, total));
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
  unsigned lanes = laneCount(doubted.getType());
  if (lanes == 1)
    return b.valuesIf(doubted, sums, [&] { return redo(place); });
  Value isAny = vector::ReductionOp::create(b, vector::CombiningKind::OR, doubted);
  return b.valuesIf(isAny, sums, [&] {
    IndexEmitter::Scope scope(kernel.indices);
    return kernel.loop(
        kernel.emit(0), kernel.emit(lanes), 1, sums, [&](Value lane, ValueRange old) {
          Sums next =
              redo({place.batch, place.row + kernel.bindCounter(lane, lanes), place.column});
          Value all = b.integers(lane.getType(), llvm::to_vector(llvm::seq<int64_t>(lanes)));
          Value isOwn = b.bitAnd(b.compare(Builder::Predicate::eq, all, lane), doubted);
          for (auto [sum, before] : llvm::zip_equal(next, old))
            sum = b.select(isOwn, sum, before);
          return next;
        });
  });
}

Epilogue::Sums Epilogue::redo(const Place &place) {
  IndexEmitter::Scope scope(kernel.indices);
  Sums exact =
      addTerms(place, doubt->terms.whole, Sums(product.accumulators(), b.real(b.getF64Type(), 0)));
  if (doubt->terms.ragged)
    exact = addTerms(place, *doubt->terms.ragged, exact);
  for (Value &sum : exact)
    sum = arith::TruncFOp::create(b, b.getF32Type(), sum);
  return exact;
}

bool Epilogue::hasLoops() const {
  return plan.tiling.ragged || !product.op.getEpilogue().getOps<ReduceOp>().empty();
}

unsigned Epilogue::lanesUpTo(unsigned most) const {
  bool takesOne = hasLoops() || (doubt && !kernel.machine.isGpu());
  return !split && takesOne ? 1 : std::gcd<int64_t>(product.rows.knownDivisor(), most);
}

int64_t Epilogue::reads() const {
  auto loads = product.op.getEpilogue().getOps<LoadOp>();
  return split ? 0 : static_cast<int64_t>(llvm::range_size(loads));
}

DecodeEmitter &Epilogue::outputAt(const Place &place, unsigned lanes) {
  auto rows = llvm::map_to_vector(llvm::seq<int64_t>(lanes),
                                  [&](int64_t lane) { return place.row + lane; });
  Place own = product.inOp(place);
  return outputs.emplace_back(
      kernel, lanes, product.op.getEpilogue(),
      Run{*LaneIndex::of(own.batch), *LaneIndex::of(own.column), *LaneIndex::of(rows)});
}

DecodeEmitter &Epilogue::readAhead(const Place &place, unsigned lanes) {
  IndexExpr group = kernel.clampBelow(place.row.floorDiv(lanes), product.rows.floorDiv(lanes));
  DecodeEmitter &output = outputAt(
      {place.batch, group * lanes, kernel.clampBelow(place.column, product.columns)}, lanes);
  Block &body = product.op.getEpilogue().front();
  SmallVector<Value> data(body.getArguments().drop_front(ContractOp::kIndices));
  llvm::append_range(data, body.getOps<LoadOp>());
  DenseSet<Value> late = dependentsOf(body, data);
  for (LoadOp load : body.getOps<LoadOp>())
    if (!late.contains(load.getOffset()))
      output.emit(load);
  return output;
}

void Epilogue::ifExists(const Place &place, unsigned lanes,
                        function_ref<void(const Place &)> body) {
  IndexExpr groups = product.rows.floorDiv(lanes);
  Value group = kernel.emit(place.row.floorDiv(lanes)), column = kernel.emit(place.column);
  kernel.ifThen(b.bitAnd(product.hasColumn(place.column), kernel.isBelow(group, groups)), [&] {
    body({place.batch, kernel.bindCounter(group, groups) * lanes,
          kernel.bindCounter(column, product.columns)});
  });
}

void Epilogue::store(DecodeEmitter &output, ArrayRef<Value> sums) {
  for (auto [accumulator, sum] : llvm::zip_equal(product.op.getAccumulators(), sums))
    output.define(accumulator, sum);
  for (StoreOp each : product.op.getEpilogue().getOps<StoreOp>())
    output.emitStore(each);
}

void Epilogue::emit(const Place &place, function_ref<Value(int64_t)> sumOf, DecodeEmitter *ahead,
                    unsigned lanes) {
  ifExists(place, lanes, [&](const Place &inside) {
    Sums sums =
        llvm::to_vector_of<Value>(llvm::map_range(llvm::seq(product.accumulators()), sumOf));
    if (split) {
      storeSplit(product, *split, inside, sums);
      return;
    }
    if (plan.tiling.ragged)
      sums = addTerms(inside, *plan.tiling.ragged, sums);
    if (doubt)
      sums = confirm(inside, sums);

    DecodeEmitter &output = ahead ? *ahead : outputAt(inside, lanes);
    product.statistics.defineArguments(product, output, inside);
    store(output, sums);
  });
}

bool Epilogue::isShort() const {
  constexpr size_t kMostOps = 128;
  return split || (!hasLoops() && !doubt &&
                   !llvm::hasNItemsOrMore(product.op.getEpilogue().front(), kMostOps));
}

void Epilogue::emitColumns(const Place &first, ArrayRef<Column> columns) {
  unsigned lanes = laneCount(columns.front().sums.front().getType());
  ifExists(first, lanes, [&](const Place &leader) {
    // No read moves past a store, so all reads come first.
    std::vector<std::pair<DecodeEmitter *, Sums>> ready;
    for (auto [column, sums] : columns) {
      Place place = {leader.batch, leader.row, column};
      // A column that does not exist repeats the first.
      if (Value exists = product.hasColumn(column); !matchPattern(exists, m_One())) {
        Value own = kernel.emit(column);
        place.column =
            kernel.bindCounter(b.select(exists, own, kernel.emit(leader.column)), product.columns);
        for (auto [sum, other] : llvm::zip_equal(sums, columns.front().sums))
          sum = b.select(exists, sum, other);
      }
      if (split) {
        storeSplit(product, *split, place, sums);
        continue;
      }
      ready.emplace_back(&readAhead(place, lanes), sums);
      product.statistics.defineArguments(product, *ready.back().first, place);
    }
    for (auto &[output, sums] : ready)
      store(*output, sums);
  });
}

void scheduleFinish(Product &product, const TermPlan &plan) {
  Builder &b = product.kernel.b;
  Epilogue epilogue(product, plan);
  DecodeEmitter probe = product.probe(plan);
  if (!product.narrowing && llvm::any_of(product.weights, [&](Factor each) {
        return WeightEmitter(probe, each.narrow).mayTakeShortcuts();
      }))
    epilogue.doubtSums({singleElements(IndexExpr(product.depth))}, 0);
  unsigned lanes = epilogue.lanesUpTo(kSumsInAccess);
  Indices shape = {product.columns, product.rows.floorDiv(lanes)};
  product.kernel.forEachThread(shape, [&](const Indices &at) {
    Place place = {0, at[1] * lanes, at[0]};
    auto addSplits = [&](int64_t accumulator) {
      Value total;
      for (int64_t split = 0; split < product.splits(); ++split) {
        Value bits =
            ReadOp::create(b, Builder::withLanes(b.getI32Type(), lanes), product.splitSums(),
                           splitSumAt(product, split, accumulator, place), 0, lanes * kSumBytes);
        Value sum = b.bitcast(bits, product.sumType());
        total = total ? b.plus(total, sum) : sum;
      }
      return total;
    };
    epilogue.emit(place, addSplits, nullptr, lanes);
  });
}

} // namespace fly
