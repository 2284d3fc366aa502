#include "Schedule/Contract/RowPrefetch.h"

namespace fly {
namespace {

constexpr int64_t kLineBytes = 64, kPageBytes = 4096;

} // namespace

RowPrefetch::RowPrefetch(Product &product, const TermPlan &plan, const Place &first,
                         const Pace &pace)
    : kernel(product.kernel), groupsAhead(pace.groupsAhead) {
  DecodeEmitter start = product.weightsAt(first, plan.termsAt(0, 0, 1), 1);
  DenseSet<Value> seen;
  for (RowLoad load : product.findRowLoads()) {
    int64_t group = load.rowStride * pace.rows, bytes = elementBytes(load.op.getBuffer());
    bool isMostlyGaps = load.rowStride > 2 * plan.tiles() * plan.tileSize();
    if (group * bytes < kLineBytes ||
        (load.rowStride * bytes >= kPageBytes && !pace.takesLongRows) || isMostlyGaps ||
        load.op->getParentOp() != product.op || !seen.insert(load.op.getBuffer()).second)
      continue;
    IndexExpr offset = (*start.analysis.of(load.op.getOffset()).index)[0];
    streams.push_back({kernel.argument(load.op.getBuffer()), start.emit(offset), group,
                       llvm::divideCeilSigned(group, pace.steps)});
  }
}

void RowPrefetch::emitShare(const IndexExpr &step) {
  for (const Stream &stream : streams) {
    int64_t bytes = elementBytes(stream.pointer);
    Value offset = kernel.b.add(stream.start, kernel.emit(step * stream.share));
    for (int64_t line = 0; line < stream.share * bytes; line += kLineBytes)
      PrefetchOp::create(kernel.b, stream.pointer, offset,
                         groupsAhead * stream.group * bytes + line);
  }
}

} // namespace fly
