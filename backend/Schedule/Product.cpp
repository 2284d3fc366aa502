#include "Schedule/Product.h"

#include "Schedule/Accesses.h"
#include "Schedule/Reduction.h"

#include "mlir/Transforms/RegionUtils.h"

namespace fly {
namespace {

/// A value and all that it is computed from.
llvm::SetVector<Value> sourcesOf(Value value) {
  llvm::SetVector<Value> sources;
  sources.insert(value);
  for (size_t next = 0; next < sources.size(); ++next)
    if (Operation *op = sources[next].getDefiningOp())
      op->walk([&](Operation *inner) { sources.insert_range(inner->getOperands()); });
  return sources;
}

/// Lets a weight's last multiplication and addition round once.
void allowFusedMultiplyAdd(Value weight) {
  while (isa_and_present<arith::ExtFOp, arith::TruncFOp>(weight.getDefiningOp()))
    weight = weight.getDefiningOp()->getOperand(0);
  Operation *sum = weight.getDefiningOp();
  if (!isa_and_present<arith::AddFOp, arith::SubFOp>(sum))
    return;
  auto contract = arith::FastMathFlagsAttr::get(sum->getContext(), arith::FastMathFlags::contract);
  sum->setAttr(cast<arith::ArithFastMathInterface>(sum).getFastMathAttrName(), contract);
  for (Value operand : sum->getOperands())
    if (auto multiply = operand.getDefiningOp<arith::MulFOp>())
      multiply.setFastmathAttr(contract);
}

} // namespace

TermEmitter::TermEmitter(ScheduledKernel &kernel, ArrayRef<IndexExpr> at, ReduceOp op,
                         const LaneIndex &run, unsigned lanes)
    : output(kernel, 1, kernel.map, inEveryLane(at)), terms(kernel, lanes, op, run, &output) {}

LaneIndex TermPlan::termsAt(const IndexExpr &tile, const IndexExpr &element, unsigned count) const {
  int64_t span = tiling.whole.span, period = std::ssize(order);
  IndexExpr first =
      tiling.whole.indexOf(tile, element.floorDiv(span) * span).front() + element.mod(span);
  return *LaneIndex::of(llvm::map_to_vector(llvm::seq<int64_t>(count), [&](int64_t lane) {
    return first + (lane - lane % period + order[lane % period]);
  }));
}

std::optional<Product> Product::find(ScheduledKernel &kernel) {
  auto reductions = kernel.map.getOps<ReduceOp>();
  if (!llvm::hasSingleElement(reductions))
    return std::nullopt;
  ReduceOp op = *reductions.begin();
  auto term = op.getYielded().getDefiningOp<arith::MulFOp>();
  if (!op.getBatch() || op.getKind() != ReduceKind::Sum || !term || !op.getType().isF32() ||
      op.getExtents().size() != 1 || kernel.extentsOf(op).front().asConstant().value_or(0) < 1)
    return std::nullopt;
  return Product(kernel, op, term);
}

Product::Product(ScheduledKernel &kernel, ReduceOp op, arith::MulFOp term)
    : kernel(kernel), op(op), activation(term.getLhs()), weight(term.getRhs()),
      extents(kernel.extentsOf(kernel.map)) {
  llvm::SetVector<Value> ofActivation = sourcesOf(activation), ofWeight = sourcesOf(weight);
  for (Value source : ofWeight)
    weightOps.insert(source.getDefiningOp());
  for (auto [index, extent] : llvm::zip_equal(kernel.map.getBody()->getArguments(), extents))
    roles.push_back(!ofWeight.contains(index)       ? Role::Column
                    : !ofActivation.contains(index) ? Role::Row
                                                    : Role::Batch);
  // Only the innermost rows are sure to be equally far apart.
  for (auto [role, extent] : llvm::reverse(llvm::zip_equal(roles, extents))) {
    if (role == Role::Row && rows != 1)
      role = Role::Batch;
    IndexExpr &count = role == Role::Row ? rows : role == Role::Column ? columns : batches;
    count = count * extent;
  }
  allowFusedMultiplyAdd(weight);
}

Indices Product::indexOf(const Place &place) const {
  Indices at(extents.size());
  for (auto [role, position] :
       {std::pair(Role::Batch, place.batch), std::pair(Role::Row, place.row),
        std::pair(Role::Column, place.column)}) {
    SmallVector<size_t> dims = llvm::filter_to_vector(llvm::seq(roles.size()), [&](size_t dim) {
      return roles[dim] == role && extents[dim] != 1;
    });
    auto sizes = llvm::map_to_vector(dims, [&](size_t dim) { return extents[dim]; });
    for (auto [dim, index] : llvm::zip_equal(dims, delinearize(position, sizes)))
      at[dim] = index;
  }
  return at;
}

Place Product::anyPlace() {
  auto below = [&](const IndexExpr &extent) {
    return IndexExpr::counter(kernel.context.newVariable(), extent);
  };
  return {below(batches), below(rows), below(columns)};
}

TermEmitter Product::emitterAt(const Place &place, const LaneIndex &terms, unsigned lanes) {
  return {kernel, indexOf(place), op, terms, lanes};
}

TermEmitter Product::probe(const TermPlan &plan, unsigned lanes) {
  IndexExpr tile = IndexExpr::counter(kernel.context.newVariable(), plan.tiles());
  return emitterAt(anyPlace(), plan.termsAt(tile, 0, lanes), lanes);
}

size_t Product::varyingLoads(DecodeEmitter &terms) const {
  llvm::SetVector<Value> seen;
  seen.insert(weight);
  llvm::SmallDenseSet<int64_t> origins;
  size_t gathers = 0;
  for (size_t next = 0; next < seen.size(); ++next) {
    Value value = seen[next];
    const LaneInfo &info = terms.analysis.of(value);
    if (info.uniform || !value.getDefiningOp())
      continue;
    if (info.bits)
      for (BitSource bit : (*info.bits)[0])
        origins.insert(bit.origin);
    else if (isa<LoadOp>(value.getDefiningOp()))
      ++gathers;
    else if (info.alias)
      seen.insert(info.alias);
    else
      seen.insert_range(value.getDefiningOp()->getOperands());
  }
  origins.erase(BitSource::kConstant);
  return origins.size() + gathers;
}

std::optional<TermPlan> Product::planTerms(int64_t elements) {
  LaneAnalysis output(kernel.context, 1, nullptr, kernel.map, inEveryLane(indexOf(anyPlace())));
  TermPlan plan = {planTermTiles(kernel, op, output, {elements, weightOps})};
  if (plan.tiling.whole.span % TermTile::kPiece != 0 || plan.tiles() == 0)
    return std::nullopt;
  for (unsigned lanes : {32, 16, 8}) {
    if (plan.tiling.whole.span % lanes != 0)
      continue;
    TermEmitter emitter = probe(plan, lanes);
    if (size_t varying = varyingLoads(emitter.terms); varying < plan.varyingLoads) {
      plan.varyingLoads = varying;
      plan.tiling.whole.lanes = lanes;
    }
  }
  return plan;
}

SmallVector<RowLoad> Product::findRowLoads() {
  Place place = anyPlace();
  int64_t row = kernel.context.newVariable();
  place.row = IndexExpr::counter(row, rows);
  LaneAnalysis output(kernel.context, 1, nullptr, kernel.map, inEveryLane(indexOf(place)));
  int64_t term = kernel.context.newVariable();
  Accesses accesses =
      findAccesses(kernel, op, IndexExpr::counter(term, kernel.extentsOf(op).front()), &output);
  SmallVector<RowLoad> loads;
  for (const Access &load : accesses.loads)
    if (weightOps.contains(load.op) && load.offset.dependsOn(row))
      loads.push_back(
          {cast<LoadOp>(load.op), load.offset.coefficientOf(row), load.offset.coefficientOf(term)});
  return loads;
}

bool Product::isPackedAcrossRows() {
  return llvm::any_of(findRowLoads(),
                      [](const RowLoad &load) { return std::abs(load.termStride) > 1; });
}

Indices Product::rowsOfGroup(const IndexExpr &group, int64_t count) {
  // Whole groups stay a constant apart, and so share their address arithmetic.
  bool divides = rows.knownDivisor() % count == 0;
  IndexExpr first = (divides ? kernel.clampBelow(group, rows.floorDiv(count)) : group) * count;
  return llvm::map_to_vector<4>(llvm::seq(count), [&](int64_t row) {
    return divides ? first + row : kernel.clampBelow(first + row, rows);
  });
}

void Product::finishOutput(const Place &place, const TermPlan &plan, function_ref<Value()> sum) {
  Builder &b = kernel.b;
  Value row = kernel.emit(place.row), column = kernel.emit(place.column);
  kernel.ifThen(b.bitAnd(kernel.isBelow(row, rows), kernel.isBelow(column, columns)), [&] {
    Place inside = {place.batch, kernel.bindCounter(row, rows),
                    kernel.bindCounter(column, columns)};
    DecodeEmitter output(kernel, 1, kernel.map, inEveryLane(indexOf(inside)));
    Partial total = {sum()};
    if (const std::optional<TileSpace> &rest = plan.tiling.ragged) {
      Reduction reduction(kernel, op);
      reduction.emitCaptures(output);
      Value begin = kernel.emit(0), end = kernel.emit(rest->tileCount());
      total = kernel.loop(begin, end, 1, total, [&](Value term, ValueRange carried) {
        Run run = rest->runsOf(kernel.bindCounter(term, rest->tileCount())).front();
        return reduction.accumulate(Partial(carried), output, run, 1);
      });
    }
    output.define(op, total.front());
    for (StoreOp store : kernel.map.getOps<StoreOp>())
      output.emitStore(store);
  });
}

} // namespace fly
