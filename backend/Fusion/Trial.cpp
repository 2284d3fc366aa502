#include "Fusion/Trial.h"

#include "Analysis/Dependence.h"
#include "Fusion/Outliner.h"
#include "Import/Importer.h"
#include "Transforms/Transforms.h"

namespace fly::graph {
namespace {

bool isFlat(fly::ReduceOp reduce) { return reduce.getOps<fly::ReduceOp>().empty(); }

/// Whether each reduction is over one row of the activations at most, or over a short block of it.
bool quantisesByRows(ContractOp op) {
  constexpr int64_t kLongestBlock = 256;
  Block &block = op.getLhs().front();
  DenseSet<Value> changing = dependentsOf(block, block.getArguments().back());
  return llvm::all_of(block.getOps<fly::ReduceOp>(), [&](fly::ReduceOp reduce) {
    std::optional<int64_t> terms = 1, depth = getConstantIntValue(op.getK());
    for (Value extent : reduce.getExtents()) {
      std::optional<int64_t> size = getConstantIntValue(extent);
      terms = terms && size ? std::optional(*terms * *size) : std::nullopt;
    }
    if (!isFlat(reduce) || changing.contains(reduce))
      return isFlat(reduce) && terms && *terms <= kLongestBlock;
    return llvm::equal(reduce.getExtents(), ValueRange(op.getK())) || (terms && depth >= terms);
  });
}

bool differsForEachOutput(fly::ReduceOp reduce) {
  auto map = cast<MapOp>(reduce->getParentOp());
  return llvm::all_of(map.getBody()->getArguments(), [&](BlockArgument index) {
    return matchPattern(map.getExtents()[index.getArgNumber()], m_One()) ||
           dependentsOf(*map.getBody(), index).contains(reduce);
  });
}

bool reducesWholeRows(Operation *section) {
  if (auto contract = dyn_cast<ContractOp>(section); contract && contract.getNarrow())
    return quantisesByRows(contract);
  auto map = dyn_cast<MapOp>(section);
  Block &block = map ? *map.getBody() : cast<ContractOp>(section).getLhs().front();
  auto reductions = block.getOps<fly::ReduceOp>();
  if (!llvm::all_of(reductions, isFlat))
    return false;
  if (map)
    return rowDimensionOf(map) || llvm::all_of(reductions, differsForEachOutput);
  DenseSet<Value> changing = dependentsOf(block, block.getArguments().back());
  return llvm::none_of(reductions, [&](fly::ReduceOp each) { return changing.contains(each); });
}

} // namespace

bool repeatsNoWork(FuncOp function, const Group &kernel) {
  OwningOpRef<ModuleOp> module = importIfRowsAreUsedOnce(*draftKernel(function, kernel));
  if (!module)
    return false;
  auto imported = cast<fly::KernelOp>(module->getBody()->front());
  hoistReductions(imported);
  return llvm::all_of(sectionsOf(imported), reducesWholeRows);
}

} // namespace fly::graph
