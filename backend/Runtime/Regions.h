// The part of the compiler that turns pieces of a PyTorch graph into executables.
#pragma once

#include "Runtime/Executable.h"

#include <memory>
#include <optional>

namespace fly::runtime {

/// A description starts with a digest of this length, which is all that a warm call reads.
constexpr size_t kDescriptionDigestLength = 32;

/// A call to compile for. Of an address only the alignment counts.
struct Example {
  std::span<const Tensor> inputs;
  Integers sizes;
  /// Whether to serve all layouts, slowly.
  bool general = false;
};

class Regions {
public:
  /// What must be known of a region before its first call.
  struct Signature {
    /// None for the CPU.
    std::optional<int> gpu;
    int64_t sizeCount, integerCount;
  };

  struct Rejection {
    int64_t node;
    std::string reason;
    /// True if the program is wrong; false if another compiler may take the node.
    bool eagerRefuses;
  };

  /// The IR that a call runs.
  struct Sources {
    struct Kernel {
      std::string text;
      /// Its arguments of type `index`.
      std::vector<int64_t> sizes;
    };
    std::vector<Kernel> kernels;
    /// Whether they stand around the framework's own product.
    bool unfused = false;
  };

  /// A region's digest, and then the region in Base64: Inductor pastes it into C++ unescaped. So
  /// the call of an op says all about its kernels.
  virtual std::string describe(std::string_view region) = 0;
  virtual Signature signatureOf(std::string_view description) = 0;
  virtual std::optional<Rejection> check(std::string_view description, const Example &example) = 0;
  virtual Sources sourcesOf(std::string_view description, const std::string &chip,
                            const Example &example) = 0;

  /// For a call in this process. A region that keeps meeting new layouts gets general kernels.
  virtual std::shared_ptr<const Executable> build(std::string_view description,
                                                  const std::string &chip,
                                                  std::span<const Tensor> inputs,
                                                  Integers sizes) = 0;
  /// With plans for the examples, in their order, whatever this process has run. A size in which
  /// they differ is not built in.
  virtual Executable buildAhead(std::string_view description, const std::string &chip,
                                std::span<const Example> examples) = 0;

protected:
  ~Regions() = default;
};

} // namespace fly::runtime
