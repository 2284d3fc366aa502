#pragma once

#include "Target/Target.h"

namespace fly {

/// What the GPU families share. Each supplies a few instructions.
class GpuTarget : public Target {
public:
  using Target::Target;

  std::optional<SmallVector<Value>> lower(Builder &builder, Operation *op) const override;
  bool lowerTransfer(Builder &builder, Operation *op, AddressOf addressOf) const override;

  /// Picks four of the eight bytes of two words; `low` holds bytes 0 to 3.
  virtual Value permuteBytes(Builder &builder, Value low, Value high, Value selector) const = 0;
  virtual Value maskAndFlip(Builder &builder, Value word, Value mask, Value flip) const {
    return builder.bitXor(builder.bitAnd(word, mask), flip);
  }

protected:
  static Machine gpuMachine(unsigned waveSize, unsigned accessAlignment);
  /// A GPU has no vector registers, so vectors are taken apart before anything else.
  static constexpr StringLiteral kFunctionPasses =
      "function(scalarizer,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),"
      "early-cse,adce)";

  virtual Value threadId(Builder &builder) const = 0;
  /// `axis` is 'x' or 'y'.
  virtual Value blockId(Builder &builder, char axis) const = 0;
  /// Of the block, or of its first `threads`.
  virtual void barrier(Builder &builder, std::optional<uint32_t> threads) const = 0;
  virtual Value matrixStep(Builder &builder, MatrixStepOp step) const = 0;
  virtual Value shuffleXor(Builder &builder, Value value, int64_t mask) const = 0;

  /// The addresses leave out the op's displacement. `inWave` is this lane's place, in bytes.
  virtual void startCopy(Builder &builder, CopyStartOp op, Value from, Value to,
                         Value inWave) const = 0;
  virtual void waitForCopies(Builder &builder) const = 0;
  /// LLVM's name for all threads of a GPU.
  virtual StringRef deviceScope() const = 0;
  /// What each thread needs beside a barrier, if that leaves device memory out.
  virtual void orderDeviceMemory(Builder & /*builder*/, LLVM::AtomicOrdering /*ordering*/) const {}

private:
  void publish(Builder &builder, PublishOp op, Value flag) const;
  void awaitPublished(Builder &builder, AwaitPublishedOp op, Value flag) const;
};

/// Looks up a table of up to 16 entries with byte permutes, four codes at a time.
Value lookUpByPermutes(Builder &builder, LookupOp lookup, const GpuTarget &target);

} // namespace fly
