// The ways in which staged activations get into a ring of shared memory. Staging.h has their
// layout.
#pragma once

#include "Schedule/Contract/GpuLoaders.h"

namespace fly {

class ActivationRing : public ActivationSource {
public:
  explicit ActivationRing(const GpuDivision &work)
      : ActivationSource(work, /*padding=*/0), kernel(work.kernel), b(kernel.b),
        roundBytes(turnBytes / work.blocking.termWaves) {}

protected:
  /// The offset, in the staged activations, of the round that one of the waves along the terms
  /// takes.
  IndexExpr sourceOf(const Turn &turn, int64_t termWave) const;

  ScheduledKernel &kernel;
  Builder &b;
  const int64_t roundBytes;
};

/// A producer starts bulk copies. Each place has two signals: that it is full, and that every wave
/// is done with it. So no turn needs a barrier, and one group of waves multiplies while another
/// decodes.
class SignalledRing : public ActivationRing {
public:
  using ActivationRing::ActivationRing;

  void begin() override;
  void acquire(const Turn &turn) const override;
  void release(const Turn &turn) const override;
  void produce() const override;

private:
  enum class Signal : uint8_t { Full, Free };

  Value signalAt(Signal signal, const IndexExpr &turn) const;
  void await(Signal signal, const IndexExpr &turn) const;
  void fill(const Turn &turn) const;
  void ifThread(int64_t thread, function_ref<void()> body) const;

  int64_t signals = 0;
};

/// Every wave copies a share of the next turn in the background, past its registers.
class CopiedRing : public ActivationRing {
public:
  using ActivationRing::ActivationRing;

  void begin() override;
  void acquire(const Turn &turn) const override;

private:
  void fill(const Turn &turn) const;

  IndexExpr wave;
};

/// Every thread reads a share, which `fly-prefetch` has it do a turn early, and writes it.
class WrittenRing : public ActivationRing {
public:
  using ActivationRing::ActivationRing;

  void acquire(const Turn &turn) const override;
};

} // namespace fly
