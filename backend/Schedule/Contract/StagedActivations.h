// Activations in device memory, in the very bytes that a group of waves reads from shared memory.
//
// A round is one tile of terms for each slot. An entry holds one word of each of those tiles, for
// one column. Entries lie by panel of columns, then by round, by word and by column, so a block
// copies a round in one piece. A last round of zeros stands in for all beyond the terms.
#pragma once

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {

/// The elements of a column, with the zeros.
int64_t stagedDepth(const TermPlan &plan, const MatrixUnit &unit);

/// The launch that writes them.
void scheduleStaging(Product &product, const TermPlan &plan, const MatrixUnit &unit);

/// Copies them in the background into a ring of shared memory. Each place in the ring has two
/// signals: that it is full, and that every wave is done with it. So no turn needs a barrier, and
/// one group of waves multiplies while another decodes.
class ActivationRing : public ActivationSource {
public:
  explicit ActivationRing(const GpuDivision &work);

  int64_t sharedBytes() const override { return work.blocking.ringTurns * turnBytes; }
  void begin() override;
  void acquire(const IndexExpr &turn) const override;
  void release(const IndexExpr &turn) const override;
  IndexExpr startOfGroup(const IndexExpr &turn) const override;
  int64_t displacementOf(int64_t word) const override;

private:
  enum class Signal : uint8_t { Full, Free };

  Value signalAt(Signal signal, const IndexExpr &turn) const;
  void await(Signal signal, const IndexExpr &turn) const;
  void fill(const IndexExpr &turn) const;
  Value isZero(const IndexExpr &index) const;

  int64_t roundBytes, turnBytes, signals = 0;
};

} // namespace fly
