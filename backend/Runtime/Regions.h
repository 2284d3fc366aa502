// The part of the compiler that turns pieces of a PyTorch graph into executables.
#pragma once

#include "Runtime/Executable.h"

#include <map>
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

/// What a framework does to its graph to call our kernels. It knows its nodes by their ids.
struct FusedGraph {
  /// A call of a region, or else a reshape.
  struct Step {
    std::string description;
    /// An earlier step and one of its results, or -1 and a node.
    std::vector<std::pair<int64_t, int64_t>> inputs;
    /// The graph's size symbols that a region takes.
    std::vector<int64_t> symbols;
    /// Of a reshape, in the graph's symbols.
    std::vector<SizeFormula> shape;
    /// As a `graph.launch` has them.
    std::vector<int64_t> ids, replaces, sources;
    /// The results that are inputs which it has written in place.
    std::vector<int64_t> targets;
  };

  std::vector<Step> steps;
  /// Why nodes were refused.
  std::map<int64_t, std::string> reasons;
};

/// A region is a `graph.kernel`, and is known by its description (Driver/Description.h).
class Regions {
public:
  /// What must be known of a region before its first call.
  struct Signature {
    /// None for the CPU.
    std::optional<int> gpu;
    int64_t sizeCount, integerCount;
  };

  /// What a caller that traces must know of it.
  struct Interface {
    struct Output {
      std::string dtype;
      std::vector<SizeFormula> shape;
      /// The dimensions from the outermost in memory to the innermost.
      std::vector<int64_t> order;
    };
    std::string device;
    int64_t sizeCount;
    /// The new tensors.
    std::vector<Output> outputs;
    /// The last inputs are this many that it writes in place.
    int64_t targetCount;
    bool hasProduct;
  };

  /// The IR that a call runs.
  struct Sources {
    struct Kernel {
      std::string text;
      /// The same, with the user's source lines.
      std::string located;
      /// Its arguments of type `index`.
      std::vector<int64_t> sizes;
    };
    std::vector<Kernel> kernels;
    /// Whether they stand around the framework's own product.
    bool unfused = false;
    /// If they are one region's phases: the bytes of each buffer that they take after its tensors.
    std::vector<int64_t> workspace;
    /// If it runs as several regions and nothing else: each one's description and inputs. Those are
    /// numbered on from the call's, through the new tensors of each.
    std::vector<std::pair<std::string, std::vector<size_t>>> parts;
  };

  /// The first call that needed some kernels.
  struct FirstCall {
    struct Input {
      std::string dtype;
      std::vector<int64_t> sizes, strides;
      bool isHostScalar;
    };
    std::string description;
    std::vector<Input> inputs;
    /// Its sizes, and a zero for each run-time integer.
    std::vector<int64_t> numbers;
    /// The text of those that multiply.
    std::vector<std::string> kernels;
  };

  /// Takes the text of a module of the graph dialect.
  virtual FusedGraph fuse(std::string_view module) = 0;

  /// These give the description of the same region: on another device, with its tensors in another
  /// order, and with another schedule for the batch that these sizes make.
  virtual std::string onDevice(std::string_view description, const std::string &device,
                               Integers hostScalars) = 0;
  virtual std::string reordered(std::string_view description, Integers order) = 0;
  virtual std::string withVariant(std::string_view description, Integers sizes,
                                  int64_t variant) = 0;

  virtual Signature signatureOf(std::string_view description) = 0;
  virtual Interface interfaceOf(std::string_view description) = 0;
  virtual Sources sourcesOf(std::string_view description, const std::string &chip,
                            const Example &example) = 0;

  /// For a call in this process. A region that keeps meeting new layouts gets general kernels.
  virtual std::shared_ptr<const Executable> build(std::string_view description,
                                                  const std::string &chip,
                                                  std::span<const Tensor> inputs,
                                                  Integers sizes) = 0;
  /// Of all that `build` has made for this chip in which our kernels multiply.
  virtual std::vector<FirstCall> productsBuilt(const std::string &chip) = 0;
  /// With plans for the examples, in their order, whatever this process has run. A size in which
  /// they differ is not built in.
  virtual Executable buildAhead(std::string_view description, const std::string &chip,
                                std::span<const Example> examples) = 0;

  /// Whether attention with so many queries in a group, and such heads, is one fast kernel.
  virtual bool attends(const std::string &chip, const std::string &dtype, int64_t queries,
                       int64_t depth, int64_t columns) = 0;

protected:
  ~Regions() = default;
};

} // namespace fly::runtime
