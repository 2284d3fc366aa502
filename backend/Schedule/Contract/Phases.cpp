#include "Schedule/Contract/Phases.h"

#include "Analysis/LaneAnalysis.h"
#include "Dialect/Builder.h"

namespace fly {

SmallVector<Phase> Phases::launches() const {
  SmallVector<Phase> all;
  if (isGrouped)
    all.push_back(Phase::Group);
  if (sections.front().tile != 0)
    all.push_back(Phase::Stage);
  all.push_back(Phase::Multiply);
  if (splits > 1)
    all.push_back(Phase::Finish);
  return all;
}

void assignPhase(KernelOp kernel, const Phases &phases, Phase phase) {
  constexpr unsigned kAlignment = 16;
  MLIRContext *context = kernel.getContext();
  Block &body = *kernel.getBody();
  unsigned next = llvm::count_if(body.getArgumentTypes(), llvm::IsaPred<BufferType>);
  LaneContext lanes(kernel);
  LaneAnalysis sizes(lanes, 1);
  for (auto [op, section] : llvm::zip_equal(kernel.getOps<ContractOp>(), phases.sections)) {
    IndexExpr columns = (*sizes.of(phases.isGrouped ? op.getBatches() : op.getM()).index)[0];
    IndexExpr panels = (columns + section.emptySlots).floorDiv(section.panel);
    for (auto [dtype, forPanel, forColumn, besides] : section.workspace) {
      IndexExpr count = panels * forPanel + columns * forColumn + besides;
      Type type = BufferType::get(context, dtype->storageType(context), {count.toAffine(context)},
                                  {getAffineConstantExpr(1, context)}, kAlignment);
      op.getWorkspaceMutable().append(body.insertArgument(next++, type, op.getLoc()));
    }
    op.setPhase(phase);
    op.setPanel(section.panel);
    op.setGrouped(phases.isGrouped);
    if (section.tile != 0)
      op.setTile(section.tile);
    if (phases.splits > 1)
      op.setSplits(phases.splits);
    if (phases.streams != 0)
      op.setStreams(phases.streams);
    if (phase != Phase::Multiply)
      op.removeVariantAttr();
  }
}

} // namespace fly
