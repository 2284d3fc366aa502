#include "Decode/WideEntries.h"

namespace fly {

WideEntries::WideEntries(DecodeEmitter &emitter, Value value) : emitter(emitter) {
  LaneAnalysis &analysis = emitter.analysis;
  auto narrow = value.getDefiningOp<arith::TruncIOp>();
  auto shift = narrow ? narrow.getIn().getDefiningOp<arith::ShRUIOp>() : nullptr;
  auto entry = shift ? shift.getLhs().getDefiningOp<LookupOp>() : nullptr;
  if (!entry || !emitter.standsAlone())
    return;
  bits = elementBits(value.getType());
  pieces = elementBits(entry.getType()) / bits;
  const std::optional<PerLane<APInt>> &distances = analysis.of(shift.getRhs()).constant;
  DenseSet<Value> seen;
  if (bits >= 8 && distances && analysis.lanes % pieces == 0 &&
      llvm::all_of(llvm::seq(analysis.lanes),
                   [&](unsigned lane) { return (*distances)[lane] == lane % pieces * bits; }) &&
      isSameForPieces(entry, seen))
    lookup = entry;
}

bool WideEntries::isSameForPieces(Value value, DenseSet<Value> &seen) {
  const LaneInfo &info = emitter.analysis.of(value);
  auto repeats = [&](const auto &lanes) {
    return llvm::all_of(llvm::seq(emitter.analysis.lanes),
                        [&](unsigned lane) { return lanes[lane] == lanes[lane - lane % pieces]; });
  };
  if (info.uniform || !seen.insert(value).second)
    return true;
  if (info.constant)
    return repeats(*info.constant);
  if (info.hasStructure())
    return repeats(info.index->offsets);
  if (info.bits)
    return repeats(*info.bits);
  Operation *op = value.getDefiningOp();
  return op && op->getNumRegions() == 0 &&
         llvm::all_of(op->getOperands(), [&](Value each) { return isSameForPieces(each, seen); });
}

Value WideEntries::emitEntries(ArrayRef<APInt> table) const {
  Builder &b = emitter.kernel.b;
  Type entry = getLookup().getType();
  Value constant = b.constant(VectorType::get({std::ssize(table)}, entry), table);
  SmallVector<Value> entries;
  for (unsigned lane = 0; lane < emitter.analysis.lanes; lane += pieces)
    entries.push_back(
        LookupOp::create(b, entry, constant, emitter.forLane(lane).emit(getLookup().getCodes())));
  return b.fromLanes(entries);
}

Value WideEntries::emit() const {
  return emitter.kernel.b.regroup(emitEntries(*constantBits(getLookup().getTable())), bits);
}

} // namespace fly
