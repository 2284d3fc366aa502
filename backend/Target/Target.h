#pragma once

#include "Dialect/Builder.h"
#include "Support/Error.h"
#include "Target/Machine.h"

namespace fly {

/// One chip's side of the compiler, from a scheduled kernel to a binary. It needs no device.
class Target {
public:
  Target(std::string identity, const Machine &machine)
      : identity(std::move(identity)), machine(machine) {}
  virtual ~Target() = default;
  Target(const Target &) = delete;
  Target &operator=(const Target &) = delete;

  /// Those that its lowering builds, with their translations to LLVM IR.
  virtual void registerDialects(DialectRegistry &registry) const;

  /// Builds the chip's own code for `op`, and gives the values that replace its results. None
  /// leaves the op to the portable lowering.
  virtual std::optional<SmallVector<Value>> lower(Builder &builder, Operation *op) const = 0;

  /// A read that leaves the nearest cache first. Null leaves it an ordinary one.
  virtual Value readOnce(Builder & /*builder*/, ReadOp /*op*/, Value /*address*/) const {
    return {};
  }
  /// `activations` leaves out the op's displacement.
  virtual Value startMatrix(Builder & /*builder*/, MatrixStartOp /*op*/,
                            Value /*activations*/) const {
    fail("{0} has no matrix instruction for a group of waves", identity);
  }

  /// Of the element at an offset from a pointer.
  using AddressOf = function_ref<Value(Value pointer, Value offset)>;
  /// Builds a copy, or the op of a signal or a flag. False if the chip has none of its kind.
  virtual bool lowerTransfer(Builder & /*builder*/, Operation * /*op*/,
                             AddressOf /*addressOf*/) const {
    return false;
  }

  virtual std::unique_ptr<llvm::TargetMachine> createTargetMachine() const = 0;

  /// Makes `entry` launchable, and gives the LLVM passes to run, in `opt`'s syntax.
  virtual std::string prepare(llvm::Function &entry, unsigned blockThreads) const = 0;

  /// For people to read. Like `emitBinary`, it leaves `module` unfit for another run.
  virtual std::string emitAssembly(llvm::Module &module, llvm::TargetMachine &targetMachine) const;
  /// What the runtime loads.
  virtual std::string emitBinary(llvm::Module &module, llvm::TargetMachine &targetMachine) const;

  /// Differs between two targets whenever their code may.
  std::string identity;
  Machine machine;
};

} // namespace fly
