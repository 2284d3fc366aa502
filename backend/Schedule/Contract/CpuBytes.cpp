#include "Schedule/Contract/CpuBytes.h"

#include "Schedule/Schedule.h"

namespace fly {
namespace {

int64_t magnitudeOf(std::array<int64_t, 2> range) { return std::max(-range[0], range[1]); }

} // namespace

std::optional<ByteProduct> ByteProduct::of(Product &product) {
  const Machine &machine = product.kernel.machine;
  if (!product.isExact() && (!product.op.getNarrow() || machine.dotBytes == 0))
    return std::nullopt;
  std::optional<TermPlan> plan = product.planTerms(kTermsInTile);
  if (!plan)
    return std::nullopt;
  ByteProduct bytes(product, *plan);
  std::deque<DecodeEmitter> probes;
  std::vector<FactorFinder> finders = product.findFactors(probes);
  std::optional<NarrowFactor> activation = finders.front().asIntegers();
  if (!activation || activation->zero || activation->offset ||
      !(activation->range().within(-128, 127) || activation->range().within(0, 255)))
    return std::nullopt;
  bytes.activation = {
      activation->code, activation->byteLess(0), activation->scale, {}, activation->range()};
  for (FactorFinder &finder : llvm::drop_begin(finders)) {
    std::optional<NarrowFactor> weight = finder.asIntegers();
    if (!weight)
      return std::nullopt;
    int64_t lift = bytes.weights.emplace_back(bytes.weightOf(*weight)).lift;
    if (lift != 0 && !llvm::is_contained(bytes.lifts, lift))
      bytes.lifts.push_back(lift);
  }
  bytes.lanes =
      std::gcd<int64_t>(plan->tileSize(), std::max<int64_t>(machine.dotBytes, kTermPiece));
  return bytes.findGroup() ? std::optional(bytes) : std::nullopt;
}

ByteOperand ByteProduct::weightOf(const NarrowFactor &factor) const {
  Builder b(factor.end);
  Type f32 = b.getF32Type();
  Interval range = factor.range();
  bool isUnsigned = product.kernel.machine.dotsMixedSigns == (activation.range.high <= 127);
  int64_t bias = range.within(isUnsigned ? 0 : -128, isUnsigned ? 255 : 127) ? 0
                 : isUnsigned ? range.low
                              : range.low + 128;
  ByteOperand weight = {factor.code,
                        factor.byteLess(bias),
                        factor.scale,
                        factor.offset,
                        {range.low - bias, range.high - bias},
                        bias};
  if (!factor.zero && !factor.offset)
    return weight;
  // Codes that lie around 0 leave a small offset, so the two sums do not cancel.
  int64_t middle = (range.low + range.high + 1) / 2;
  weight.lift -= middle;
  Value moved = b.real(f32, static_cast<double>(middle));
  if (factor.zero)
    moved = b.binary<arith::SubFOp>(
        moved, arith::SIToFPOp::create(b, f32, b.resize(factor.zero, 32, /*isSigned=*/true)));
  if (factor.scale)
    moved = b.binary<arith::MulFOp>(moved, factor.scale);
  weight.offset = factor.offset ? b.plus(moved, factor.offset) : moved;
  return weight;
}

bool ByteProduct::findGroup() {
  SmallVector<Value> ofWeights;
  for (const ByteOperand &weight : weights)
    ofWeights.append({weight.scale, weight.offset});
  IndexExpr tile = product.anyBelow(plan.tiles());
  // A matrix unit's sums go through memory after each group.
  int64_t longest = product.kernel.machine.dotsBlocks ? kTermsInTile : kTermsInTile / 2;
  for (group = std::gcd(plan.tileSize(), longest); group >= kTermPiece; group /= 2)
    if (llvm::all_of(llvm::seq(groupsInTile()), [&](int64_t run) {
          LaneIndex terms =
              termsAt(tile, llvm::to_vector(llvm::seq(run * group, (run + 1) * group)));
          return product.sharesValues(product.op.getRhs(), ofWeights, terms) &&
                 product.sharesValues(product.op.getLhs(), activation.scale, terms);
        }))
      return true;
  return false;
}

LaneIndex ByteProduct::termsAt(const IndexExpr &tile, ArrayRef<int64_t> elements) const {
  return *LaneIndex::of(llvm::map_to_vector(
      elements, [&](int64_t element) { return plan.tiling.whole.indexOf(tile, element).front(); }));
}

/// Codes that lie at the same place in neighbouring bytes take one shift and one mask together.
SmallVector<int64_t> ByteProduct::cheapestOrder(int64_t together, bool byGroups) const {
  auto plain = llvm::to_vector(llvm::seq(plan.tileSize())), order = plain;
  DecodeEmitter probe =
      product.weightsAt({product.anyBelow(product.batches), product.anyBelow(product.rows)},
                        termsAt(product.anyBelow(plan.tiles()), plain), plain.size());
  std::optional<FieldLayout> layout = probe.analysis.fieldsOf(weights.front().code);
  if (!layout || layout->fields.empty())
    return plain;
  const PerLane<int64_t> &positions = layout->fields.front().positions;
  std::ranges::sort(order, {}, [&](int64_t element) {
    return std::tuple(byGroups ? element / group : 0, positions[element] & 7, positions[element],
                      element);
  });
  for (auto [position, element] : llvm::enumerate(order))
    if (element / group != order[position - position % together] / group)
      return cheapestOrder(together, /*byGroups=*/true);
  return order;
}

Value ByteProduct::emitForGroups(Value ofWeights, const Place &place, const IndexExpr &tile) const {
  auto firsts =
      llvm::map_to_vector(llvm::seq(groupsInTile()), [&](int64_t each) { return each * group; });
  return product.weightsAt(place, termsAt(tile, firsts), firsts.size()).emit(ofWeights);
}

Value ByteProduct::emitActivationScales(const Place &place, const IndexExpr &tile) const {
  return product.kernel.b.fromLanes(
      llvm::map_to_vector(llvm::seq(groupsInTile()), [&](int64_t each) {
        return product.emitActivations(activation.scale, place, termsAt(tile, each * group), 1);
      }));
}

Value ByteProduct::emitWeights(const ByteOperand &weight, const Place &place,
                               const LaneIndex &terms) const {
  return product.kernel.b.broadcast(product.weightsAt(place, terms, lanes).emit(weight.byte),
                                    lanes);
}

Value ByteProduct::emitActivations(const Place &place, const LaneIndex &terms) const {
  return product.emitActivations(activation.byte, place, terms, lanes);
}

bool ByteProduct::hasOffsets() const {
  return llvm::any_of(weights, [](const ByteOperand &weight) { return weight.offset; });
}

Value ByteProduct::addScaled(Value sum, Value scale, Value total) const {
  Builder &b = product.kernel.b;
  if (!product.isExact())
    sum = arith::SIToFPOp::create(b, Builder::shapedLike(b.getF32Type(), sum), sum);
  if (scale)
    return multiplyAdd(b, sum, b.broadcast(scale, laneCount(sum.getType())), total);
  return total ? b.plus(total, sum) : sum;
}

void ByteProduct::finishItem(const Place &corner, int64_t rows, const IndexExpr &columns,
                             SumPlace sumAt) const {
  ScheduledKernel &kernel = product.kernel;
  Epilogue epilogue(product, plan);
  int64_t together = epilogue.lanesUpTo(std::gcd<int64_t>(rows, kernel.machine.vectorFloats));
  forEachBelow(kernel, columns, [&](const IndexExpr &column) {
    forEachBelow(kernel, rows / together, [&](const IndexExpr &run) {
      auto sumOf = [&](int64_t accumulator) {
        return kernel.b.fromLanes(llvm::map_to_vector(llvm::seq(together), [&](int64_t lane) {
          return readOwn(kernel, product.sumType(), 1,
                         sumAt(accumulator, run * together + lane, column));
        }));
      };
      epilogue.emit({corner.batch, corner.row + run * together, corner.column + column}, sumOf,
                    nullptr, together);
    });
  });
}

DotChain::DotChain(const ByteProduct &bytes, Interval range, Value initial, bool squares)
    : b(bytes.product.kernel.b), weights{range.low, range.high},
      activations{bytes.activation.range.low, bytes.activation.range.high}, squares(squares),
      sums(initial) {
  if (bytes.product.kernel.machine.dotsPairs)
    mostSteps = llvm::maxIntN(16) /
                std::max<int64_t>(2 * magnitudeOf(weights) * magnitudeOf(activations), 1);
}

DotChain::DotChain(const ByteProduct &bytes, int64_t lanes, bool squares)
    : DotChain(bytes, {1, 1},
               bytes.product.kernel.b.zeros(
                   Builder::withLanes(bytes.product.kernel.b.getI32Type(), lanes)),
               squares) {}

void DotChain::add(Value weightBytes, Value activationBytes) {
  if (mostSteps == 0) {
    sums = DotOp::create(b, weightBytes, activationBytes, sums, weights, activations, squares);
    return;
  }
  if (steps == mostSteps)
    finish();
  if (steps++ == 0)
    pairs = b.zeros(Builder::withLanes(b.getI16Type(), 2 * laneCount(sums.getType())));
  pairs = DotOp::create(b, weightBytes, activationBytes, pairs, weights, activations);
}

void DotChain::addActivations(Value activationBytes) {
  add(b.integer(activationBytes.getType(), 1), activationBytes);
}

Value DotChain::finish() {
  if (std::exchange(steps, 0) != 0)
    sums = DotOp::create(b, b.integer(pairs.getType(), 1), pairs, sums, ArrayRef<int64_t>{1, 1},
                         ArrayRef<int64_t>{llvm::minIntN(16), llvm::maxIntN(16)});
  return sums;
}

bool scheduleCpuDots(Product &product) {
  constexpr int64_t kMostColumnsAlong = 4;
  std::optional<ByteProduct> bytes = ByteProduct::of(product);
  if (!bytes)
    return false;
  int64_t columns = product.typicalColumns();
  bool fillsLanes = columns > kMostColumnsAlong && 4 * columns >= product.kernel.machine.dotBytes;
  (fillsLanes && !product.groups ? scheduleDotsAcross : scheduleDotsAlong)(*bytes);
  return true;
}

} // namespace fly
