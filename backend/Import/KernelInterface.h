#pragma once

#include "Dialect/Graph.h"
#include "Support/SizeFormula.h"

namespace fly {

using ShapeFormula = std::vector<SizeFormula>;

ShapeFormula formulasOf(ArrayRef<AffineExpr> sizes);

/// What choosing and launching code for a `graph.kernel` must know of it. It outlives the IR.
struct KernelInterface {
  explicit KernelInterface(graph::KernelOp kernel);

  struct Input {
    const DType *dtype;
    ShapeFormula shape;
    bool isHostScalar;
  };

  struct Output {
    const DType *dtype;
    /// The dimensions from the outermost in memory to the innermost.
    std::vector<int64_t> order;
    /// Of the elements that are stored.
    ShapeFormula shape;
    /// The input that they go into, if this is no new tensor.
    std::optional<size_t> overwrites = std::nullopt;
  };

  /// What the kernel's products have in common.
  struct Product {
    /// The rows are those of them all. If it `picksWeights`, the batch is its number of products.
    SizeFormula batch, rows, depth;
    const DType *operands;
    /// Whether a result is wider than the operands.
    bool widens;
    /// Whether it is a batch of products of one column, with an index for the weights of each.
    bool picksWeights;
    bool isNarrow;
  };

  struct Attention {
    SizeFormula groups, keys;
    int64_t queries, depth, columns;
    const DType *operands;
  };

  std::string device, fault;
  /// A launch passes this many size symbols, and then the run-time integers.
  int64_t symbolCount, integerCount;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  /// The distinct shapes of all its tensors, and those of the tensors that it indexes by data.
  std::vector<ShapeFormula> shapes, tables;
  std::optional<Product> product;
  std::optional<Attention> attention;
};

} // namespace fly
