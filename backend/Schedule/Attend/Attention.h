// What the schedules of a `fly.attend` share.
#pragma once

#include "Decode/DecodeEmitter.h"
#include "Schedule/Attend/AttentionBlocking.h"

namespace fly {

inline Value yieldedBy(Region &region) { return region.front().back().getOperand(0); }

/// Runs the op's epilogue for a group, query, column and part.
void finishAttention(ScheduledKernel &kernel, AttendOp op, const Indices &at, Value sum,
                     Value total, Value top);

/// Whether a CPU's vectors divide the rows.
bool suitsCpu(const AttentionShape &shape);
void scheduleCpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape);
void scheduleGpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape);

} // namespace fly
