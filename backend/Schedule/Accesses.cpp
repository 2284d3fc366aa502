#include "Schedule/Accesses.h"

#include "mlir/Transforms/RegionUtils.h"

namespace fly {
namespace {

/// Variables of a search are numbered from here, the same way each time, and never emitted.
constexpr int64_t kFirstScratchVariable = int64_t(1) << 40;

void visitBody(ScheduledKernel &kernel, Region &region, ArrayRef<IndexExpr> at, LaneAnalysis *outer,
               Accesses &found) {
  LaneAnalysis analysis(kernel.context, 1, outer, region, inEveryLane(at));
  if (auto reduce = dyn_cast<ReduceOp>(region.getParentOp()); reduce && reduce.getPosition())
    found.forms.push_back(linearize(at, kernel.extentsOf(reduce)));

  for (Operation &each : region.front()) {
    if (isa<ReduceOp>(each)) {
      Indices inner;
      for (const IndexExpr &extent : kernel.extentsOf(&each)) {
        found.reduced.push_back(kernel.context.newVariable());
        inner.push_back(IndexExpr::counter(found.reduced.back(), extent));
      }
      visitBody(kernel, each.getRegion(0), inner, &analysis, found);
    }
    if (each.getNumResults() == 1 && analysis.of(each.getResult(0)).hasStructure())
      continue;
    for (Value operand : each.getOperands())
      if (const LaneInfo &info = analysis.of(operand); info.hasStructure())
        found.forms.push_back((*info.index)[0]);
    auto accessOf = [&](auto access) {
      return Access{(*analysis.of(access.getOffset()).index)[0], elementBytes(access.getBuffer()),
                    access};
    };
    if (auto load = dyn_cast<LoadOp>(each))
      found.loads.push_back(accessOf(load));
    if (auto store = dyn_cast<StoreOp>(each))
      found.stores.push_back(accessOf(store));
  }
}

} // namespace

SmallVector<LaneIndex, 4> inEveryLane(ArrayRef<IndexExpr> at) {
  return llvm::map_to_vector<4>(at, [](const IndexExpr &index) { return *LaneIndex::of(index); });
}

Accesses findAccesses(ScheduledKernel &kernel, Region &region, ArrayRef<IndexExpr> at,
                      LaneAnalysis *outer) {
  // What `outer` learns outlives the search, so it must learn it with variables of its own.
  if (outer)
    visitUsedValuesDefinedAbove(region, [&](OpOperand *use) { outer->of(use->get()); });
  LaneContext &context = kernel.context;
  int64_t nextVariable = std::exchange(context.nextVariable, kFirstScratchVariable);
  size_t origins = context.origins.size();
  Accesses found;
  visitBody(kernel, region, at, outer, found);
  context.nextVariable = nextVariable;
  context.origins.truncate(origins);
  return found;
}

} // namespace fly
