#include "Schedule/Contract/RowPrefetch.h"

namespace fly {

RowPrefetch::RowPrefetch(Product &product, const TermPlan &plan, const Place &first,
                         const Pace &pace)
    : kernel(product.kernel), readsOnce(pace.readsOnce) {
  IndexExpr ahead = kernel.clampBelow(first.row + pace.groupsAhead * pace.rows, product.rows);
  auto emitterAt = [&](const IndexExpr &row) {
    return product.weightsAt({first.batch, row}, plan.termsAt(0, 0, 1), 1);
  };
  DecodeEmitter start = emitterAt(ahead), top = emitterAt(0), second = emitterAt(1);
  DenseSet<std::pair<Value, int64_t>> seen;
  for (RowLoad load : product.findRowLoads()) {
    if (load.op->getParentOp() != product.op)
      continue;
    auto offsetIn = [&](DecodeEmitter &row) {
      return (*row.analysis.of(load.op.getOffset()).index)[0];
    };
    // The rows of a rotation's two halves are two streams, each of which jumps now and then.
    int64_t stride = load.rowStride != 0
                         ? load.rowStride
                         : (offsetIn(second) - offsetIn(top)).asConstant().value_or(0);
    int64_t group = stride * pace.rows, bytes = elementBytes(load.op.getBuffer());
    bool isMostlyGaps = stride > 2 * plan.tiles() * plan.tileSize();
    if (group * bytes < kLineBytes || isMostlyGaps ||
        !seen.insert({load.op.getBuffer(), offsetIn(top).getConstant() / stride}).second)
      continue;
    streams.push_back({kernel.argument(load.op.getBuffer()), start.emit(offsetIn(start)),
                       llvm::divideCeilSigned(group, pace.steps)});
  }
}

void RowPrefetch::emitShare(const IndexExpr &step) {
  for (const Stream &stream : streams) {
    int64_t bytes = elementBytes(stream.pointer);
    Value offset = kernel.b.add(stream.start, kernel.emit(step * stream.share));
    for (int64_t line = 0; line < stream.share * bytes; line += kLineBytes)
      PrefetchOp::create(kernel.b, stream.pointer, offset, line, readsOnce);
  }
}

} // namespace fly
