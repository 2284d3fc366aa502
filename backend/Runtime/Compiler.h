// The compiler, as the rest sees it. It is a library of its own, which is loaded at the first need.
// Every function may be called from any thread.
#pragma once

#include "Runtime/Device.h"

namespace fly::runtime {

class Regions;

/// A kernel, and what it looks like on the way to its binary.
struct Listing {
  KernelBinary binary;
  std::string llvm;
  std::string assembly;
  /// The weights that a block decodes in one turn of a product's loop; otherwise 0.
  int64_t turnSize = 0;
  /// Of a GPU's SIMD: the registers that its waves share for each lane, and the most waves.
  int64_t laneRegisters = 0, mostWaves = 0;
};

/// A kernel that a user wrote or copied, and calls with outputs of their own.
class TextKernel {
public:
  virtual ~TextKernel() = default;

  /// Checks the arguments, and compiles for their alignments and `chip` if it has not yet.
  virtual void launch(std::span<const Tensor> tensors, Integers numbers, Device &device,
                      const std::string &chip, Queue queue) = 0;

  std::string name;
  /// By tensor.
  std::vector<bool> written;
};

class Compiler {
public:
  static Compiler &get();

  virtual std::string buildId() const = 0;
  virtual std::string llvmVersion() const = 0;
  virtual std::vector<std::string> chips() const = 0;
  /// Throws, naming the known chips, if there is no such chip.
  virtual void checkChip(const std::string &chip) const = 0;

  /// These take the text of a `fly.kernel`.
  virtual Listing list(const std::string &kernel, const std::string &chip) const = 0;
  virtual std::unique_ptr<TextKernel> parse(const std::string &kernel) const = 0;
  /// Puts the kernel in the disk cache with this schedule of its products, where later processes
  /// find it in place of the default. Throws if it cannot be written.
  virtual void keepVariant(const std::string &kernel, const std::string &chip,
                           int64_t variant) const = 0;

  virtual Regions &regions() const = 0;

protected:
  ~Compiler() = default;
};

} // namespace fly::runtime

/// The compiler library's one symbol.
extern "C" __attribute__((visibility("default"))) fly::runtime::Compiler *flyCompiler();
