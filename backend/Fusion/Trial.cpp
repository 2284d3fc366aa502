#include "Fusion/Trial.h"

#include "Analysis/Dependence.h"
#include "Fusion/Outliner.h"
#include "Import/Importer.h"
#include "Transforms/Transforms.h"

namespace fly::graph {
namespace {

bool isFlat(fly::ReduceOp reduce) { return reduce.getOps<fly::ReduceOp>().empty(); }

bool reducesWholeRows(Operation *section) {
  auto map = dyn_cast<MapOp>(section);
  Block &block = map ? *map.getBody() : cast<ContractOp>(section).getLhs().front();
  auto reductions = block.getOps<fly::ReduceOp>();
  if (!llvm::all_of(reductions, isFlat))
    return false;
  if (map)
    return reductions.empty() || rowDimensionOf(map);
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
