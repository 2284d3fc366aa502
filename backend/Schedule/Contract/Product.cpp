#include "Schedule/Contract/Product.h"

#include "Analysis/Dependence.h"
#include "Decode/LaneMasks.h"
#include "Decode/WideEntries.h"
#include "Schedule/Accesses.h"

namespace fly {
namespace {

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

Factor factorOf(Value yielded, Region &prologue, Type storage) {
  Builder b(prologue.front().getTerminator());
  if (isa<IntegerType>(storage))
    return {yielded, b.resize(yielded, 32, /*isSigned=*/!storage.isUnsignedInteger())};
  if (!yielded.getType().isF32())
    return {yielded, arith::ExtFOp::create(b, b.getF32Type(), yielded)};
  auto extend = yielded.getDefiningOp<arith::ExtFOp>();
  return {extend ? extend.getIn() : yielded, yielded};
}

size_t varyingLoads(DecodeEmitter &terms, Value weight) {
  llvm::SetVector<Value> seen;
  seen.insert(weight);
  llvm::SmallDenseSet<int64_t> origins;
  size_t gathers = 0;
  for (size_t next = 0; next < seen.size(); ++next) {
    Value value = seen[next];
    const LaneInfo &info = terms.analysis.of(value);
    if (info.uniform || !value.getDefiningOp() || LaneMasks(terms, value))
      continue;
    if (WideEntries(terms, value)) {
      // With fewer lanes, a CPU's wide vectors would lie idle.
      if (!terms.kernel.machine.permutesOnlyBytes && !terms.kernel.machine.isGpu())
        return 0;
      continue;
    }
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

} // namespace

LaneIndex TermPlan::termsAt(const IndexExpr &tile, const IndexExpr &element, unsigned count) const {
  int64_t span = tiling.whole.span, period = std::ssize(order);
  IndexExpr first =
      tiling.whole.indexOf(tile, element.floorDiv(span) * span).front() + element.mod(span);
  return *LaneIndex::of(llvm::map_to_vector(llvm::seq<int64_t>(count), [&](int64_t lane) {
    return first + (lane - lane % period + order[lane % period]);
  }));
}

int64_t longestChain(Type operands) {
  return operands.isF32() ? 1 << 7 : operands.isF16() ? 1 << 11 : 1 << 14;
}

std::optional<Product> Product::of(ScheduledKernel &kernel, ContractOp op) {
  if (kernel.sizeOf(op.getK()).asConstant().value_or(0) < 1)
    return std::nullopt;
  return Product(kernel, op);
}

Product::Product(ScheduledKernel &kernel, ContractOp op)
    : kernel(kernel), op(op),
      activation(factorOf(op.getActivation(), op.getLhs(), op.getLhsType())),
      batches(kernel.sizeOf(op.getBatches())), rows(kernel.sizeOf(op.getN())),
      columns(kernel.sizeOf(op.getM())), depth(kernel.sizeOf(op.getK()).getConstant()),
      statistics(op) {
  if (op.getGrouped()) {
    groups.emplace(kernel, op);
    columns = groups->panels * groups->panel;
  }
  for (Value weight : op.getWeights()) {
    allowFusedMultiplyAdd(weight);
    weights.push_back(factorOf(weight, op.getRhs(), op.getRhsType()));
  }
  if (llvm::all_of(weights, [&](Factor each) { return each.narrow.getType() == operandType(); }))
    return;
  activation.narrow = activation.wide;
  for (Factor &weight : weights)
    weight.narrow = weight.wide;
}

Type Narrowing::sumType() const {
  MLIRContext *context = activation.element.getContext();
  return isa<IntegerType>(activation.element) ? Type(IntegerType::get(context, 32))
                                              : Float32Type::get(context);
}

bool Narrowing::crossesSlots() const {
  auto isSpecial = [](const NarrowWords &operand) {
    return operand.factor.exponent || elementBits(operand.element) < 8;
  };
  return isScaled && (isSpecial(activation) || llvm::any_of(weights, isSpecial));
}

int64_t Product::weightBits() const {
  return elementBits(narrowing ? narrowing->weights.front().element : operandType());
}

int64_t Product::activationBits() const {
  return elementBits(narrowing ? narrowing->activation.element : operandType());
}

int64_t Product::stagedTileBytes(int64_t terms) const {
  // The scales of a tile take one more piece.
  constexpr int64_t kPieceBytes = 16;
  return stagedBytes(terms) + (narrowing && narrowing->stagesExponents() ? kPieceBytes : 0);
}

int64_t Product::typicalColumns() {
  if (groups)
    return groups->panel;
  return columns == 1 ? 1 : static_cast<int64_t>(llvm::PowerOf2Ceil(op.getTypicalM()));
}

int64_t Product::typicalBatches() {
  constexpr int64_t kSomeBatches = 8;
  if (groups)
    return std::lround(expectedPanels(op.getTypicalM(), groups->count(), groups->panel));
  return batches.asConstant().value_or(columns == 1 && op.getTypicalM() > 1 ? op.getTypicalM()
                                                                            : kSomeBatches);
}

Place Product::inOp(const Place &place) {
  return groups ? Place{kernel.clampBelow(groups->batchIn(place.column), batches), place.row, 0}
                : place;
}

Value Product::hasColumn(const IndexExpr &column) {
  if (groups)
    return kernel.isBelow(kernel.emit(groups->batchIn(column)), batches);
  return column.isBelow(columns) ? kernel.b.integer(kernel.b.getI1Type(), 1)
                                 : kernel.isBelow(kernel.emit(column), columns);
}

int64_t Product::streams() {
  int64_t own = rows.getConstant() * accumulators();
  return shareOfStreams(op.getStreams().value_or(0), own, own + kernel.siblings.rows);
}

IndexExpr Product::anyBelow(const IndexExpr &extent) {
  return IndexExpr::counter(kernel.context.newVariable(), extent);
}

Value Product::emitActivations(Value factor, const Place &place, const LaneIndex &terms,
                               unsigned lanes) {
  return withActivations(place, terms, lanes, [&](DecodeEmitter &prologue) {
    return kernel.b.broadcast(prologue.emit(factor), lanes);
  });
}

Value Product::withActivations(const Place &place, const LaneIndex &terms, unsigned lanes,
                               function_ref<Value(DecodeEmitter &)> use) {
  Place own = inOp(place);
  DecodeEmitter prologue(kernel, lanes, op.getLhs(),
                         {*LaneIndex::of(own.batch), *LaneIndex::of(own.column), terms});
  statistics.define(*this, prologue, place);
  return use(prologue);
}

DecodeEmitter Product::weightsAt(const Place &place, const LaneIndex &terms, unsigned lanes) {
  return {
      kernel, lanes, op.getRhs(), {*LaneIndex::of(place.batch), *LaneIndex::of(place.row), terms}};
}

DecodeEmitter Product::probe(const TermPlan &plan, unsigned lanes) {
  IndexExpr tile = anyBelow(plan.tiles());
  return weightsAt({anyBelow(batches), anyBelow(rows)}, plan.termsAt(tile, 0, lanes), lanes);
}

std::vector<FactorFinder> Product::findFactors(std::deque<DecodeEmitter> &probes) {
  LaneIndex terms = {anyBelow(IndexExpr(depth).ceilDiv(kTermPiece)) * kTermPiece,
                     PerLane<int64_t>(llvm::to_vector<1>(llvm::seq(kTermPiece)))};
  auto probeOf = [&](Region &prologue) -> DecodeEmitter & {
    Run at = inEveryLane({anyBelow(batches), anyBelow(kernel.sizeOf(extentsOf(prologue)[1]))});
    at.push_back(terms);
    return probes.emplace_back(kernel, kTermPiece, prologue, at);
  };
  std::vector<FactorFinder> finders = {
      {probeOf(op.getLhs()), op.getLhs(), op.getActivation(), op.getLhsType()}};
  DecodeEmitter &ofWeights = probeOf(op.getRhs());
  for (Value weight : op.getWeights())
    finders.emplace_back(ofWeights, op.getRhs(), weight, op.getRhsType());
  return finders;
}

bool Product::sharesValues(Region &prologue, ArrayRef<Value> values, const LaneIndex &terms) {
  Run at = inEveryLane({anyBelow(batches), anyBelow(kernel.sizeOf(extentsOf(prologue)[1]))});
  at.push_back(terms);
  LaneAnalysis analysis(kernel.context, terms.offsets.size(), nullptr, prologue, at);
  return llvm::all_of(values, [&](Value each) { return !each || analysis.of(each).uniform; });
}

bool Product::sharesValues(Region &prologue, ArrayRef<Value> values) {
  DenseSet<Value> changing = dependentsOf(prologue.front(), prologue.getArguments().back());
  return llvm::none_of(values, [&](Value each) { return each && changing.contains(each); });
}

std::optional<TermPlan> Product::planTerms(int64_t elements) {
  TermPlan plan = {
      planTermTiles(kernel, op.getRhs(), {anyBelow(batches), anyBelow(rows)}, elements)};
  if (plan.tiling.whole.span % kTermPiece != 0 || plan.tiles() == 0)
    return std::nullopt;
  for (unsigned lanes : {32, 16, 8}) {
    if (plan.tiling.whole.span % lanes != 0)
      continue;
    DecodeEmitter terms = probe(plan, lanes);
    size_t varying = 0;
    for (Factor weight : weights)
      varying = std::max(varying, varyingLoads(terms, weight.narrow));
    if (varying < plan.varyingLoads) {
      plan.varyingLoads = varying;
      plan.tiling.whole.lanes = lanes;
    }
  }
  return plan;
}

SmallVector<RowLoad> Product::findRowLoads() {
  int64_t row = kernel.context.newVariable(), term = kernel.context.newVariable();
  Indices at = {anyBelow(batches), IndexExpr::counter(row, rows), IndexExpr::counter(term, depth)};
  SmallVector<RowLoad> loads;
  for (const Access &load : findAccesses(kernel, op.getRhs(), at, nullptr).loads)
    if (load.offset.dependsOn(row))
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

} // namespace fly
