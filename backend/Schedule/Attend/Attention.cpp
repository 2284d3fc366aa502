#include "Schedule/Attend/Attention.h"

#include "Schedule/Accesses.h"
#include "Schedule/Schedule.h"
#include "Support/Error.h"

namespace fly {

void finishAttention(ScheduledKernel &kernel, AttendOp op, const Indices &at, Value sum,
                     Value total, Value top) {
  Region &region = op.getEpilogue();
  DecodeEmitter output(kernel, 1, region, inEveryLane(at));
  for (auto [argument, figure] :
       llvm::zip_equal(region.getArguments().take_back(3), std::array{sum, total, top}))
    output.define(argument, figure);
  for (StoreOp store : region.getOps<StoreOp>())
    output.emitStore(store);
}

void scheduleAttention(ScheduledKernel &kernel, AttendOp op) {
  auto known = [&](Value size) {
    std::optional<int64_t> value = kernel.sizeOf(size).asConstant();
    if (value.value_or(0) < 1)
      fail("a fly.attend needs a constant, positive m, k, d and parts");
    return *value;
  };
  AttentionShape shape = {op.getOperandType(), op.getTypicalGroups(), known(op.getParts()),
                          known(op.getM()),    known(op.getK()),      known(op.getD())};
  (kernel.machine.isGpu() ? scheduleGpuAttention : scheduleCpuAttention)(kernel, op, shape);
}

} // namespace fly
