#pragma once

#include "Support/DType.h"
#include "Support/Error.h"
#include "Support/SizeFormula.h"

namespace fly {

struct RegionOperand {
  enum class Kind : uint8_t {
    Node,
    Integer,
    /// An integer from 2^63 on; `value` holds its bits.
    Unsigned,
    /// A Python float; `value` holds its bits.
    Real,
    Boolean,
    /// The run-time integer at position `value`.
    Runtime,
  };
  Kind kind;
  int64_t value;
};

using ShapeFormula = SmallVector<SizeFormula, 4>;

struct RegionNode {
  std::string op;
  const DType *dtype = nullptr;
  ShapeFormula shape;
  SmallVector<RegionOperand, 2> operands;
  /// Dimension numbers and flags.
  SmallVector<int64_t> options;
  /// Starts and steps.
  ShapeFormula sizes;
  /// The bytes of a constant.
  std::string data;
};

struct RegionOutput {
  int64_t node;
  /// The dimensions from the outermost in memory to the innermost.
  SmallVector<int64_t> order;
};

/// A piece of a PyTorch graph that becomes one kernel, as `fly_torch/_frontend/region.py` writes
/// it. Operands come before their users, and the outputs have one shape.
struct RegionGraph {
  /// Whether the tensors are on a GPU, where eager rounds some scalars differently.
  bool onGpu = false;
  int64_t deviceIndex = 0;
  const DType *defaultFloat = nullptr;
  /// A launch passes this many size symbols, and then the run-time integers.
  int64_t symbolCount = 0;
  int64_t integerCount = 0;
  std::vector<RegionNode> nodes;
  /// The node of each tensor argument: an "input", or a "host_scalar" that is passed by value.
  SmallVector<int64_t> inputs;
  SmallVector<RegionOutput> outputs;

  /// The one "product" node, if there is one.
  const RegionNode *product() const;

  static RegionGraph parse(StringRef text);
};

/// The options of a "product" node. Its operands are two matrices, or batches of them, and perhaps
/// a bias. The activations and the bias are inputs.
struct ProductOptions {
  explicit ProductOptions(const RegionNode &node)
      : weight(node.options[0]), tunedBatch(node.options[1]), variant(node.options[2]),
        weightOrder(ArrayRef(node.options).drop_front(3)) {}

  /// The operand that is decoded.
  int64_t weight;
  /// The schedule that a search found, and the batch that it is for.
  int64_t tunedBatch, variant;
  /// How eager lays the decoded weights out.
  ArrayRef<int64_t> weightOrder;
};

/// A node that cannot be compiled.
class NodeError : public Error {
public:
  NodeError(const std::string &message, bool eagerRefuses)
      : Error(message), eagerRefuses(eagerRefuses) {}

  /// True if the program is wrong; false if another compiler may take the node.
  bool eagerRefuses;
  int64_t node = -1;
};

template <typename... Args>
[[noreturn]] void unsupported(const char *format, Args &&...args) {
  throw NodeError(llvm::formatv(format, std::forward<Args>(args)...).str(), false);
}

} // namespace fly
