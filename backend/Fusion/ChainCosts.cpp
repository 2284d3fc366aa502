// Either compiler reads a chain's inputs and writes its results once. This weighs what each of them
// spends beyond that. benchmarks/ordinary.py measures both.
#include "Fusion/Chains.h"

namespace fly::graph {
namespace {

/// For each element, the bytes that memory could deliver in the time that is lost.
struct Losses {
  /// Inductor's, where codes are interleaved or looked up, where narrow integers are reduced, and
  /// on any other packed data.
  double unpacking, narrowReduction, packed;
  /// Ours. Transcendental functions are computed in wider floats, float sums on a CPU too. No
  /// schedule transposes in shared memory, or has several threads of a GPU share a column.
  double function, transpose, reduction, columnReduction;
};

constexpr Losses kOnCpu = {.unpacking = 16,
                           .narrowReduction = 8,
                           .packed = 0.1,
                           .function = 2,
                           .transpose = 32,
                           .reduction = 1,
                           .columnReduction = 1};
constexpr Losses kOnGpu = {.unpacking = 4,
                           .narrowReduction = 0,
                           .packed = 0.1,
                           .function = 6,
                           .transpose = 32,
                           .reduction = 1,
                           .columnReduction = 16};

/// Elements this far apart are in different lines of a cache.
constexpr int64_t kFarStride = 64;
/// A reduction of fewer terms fills no vector.
constexpr double kLongRow = 16;

bool isNarrowCode(Value tensor) { return isCode(tensor) && dtypeOf(tensor).bytes <= 2; }

/// Narrow integers are divided to unpack their digits.
bool worksOnBits(const Node *node) {
  using enum Function;
  return (isCode(node->result()) && applies(node, {and_, or_, xor_, shift_left_, shift_right_})) ||
         (isNarrowCode(node->result()) &&
          applies(node, {div_floor_, div_trunc_, remainder_, fmod_}));
}

class Comparison {
public:
  Comparison(const Chains &chains, const Chain &chain)
      : chains(chains), costs(chains.costs), chain(chain),
        losses(isOnGpu(chain.nodes.back()) ? kOnGpu : kOnCpu) {
    for (const Node *node : chain.nodes) {
      hasBits |= worksOnBits(node);
      addInputs(node);
      addWork(node);
      addResult(node);
    }
  }

  bool favoursUs() const {
    // A chain with symbolic sizes may be large at its next call.
    bool isPacking = (hasBits && readsCodes) || writesNarrowCodes;
    if (chain.isSmall() && (ours.bytes == 0 || (isStatic && (isPacking || ours.launches == 0))))
      return true;
    return theirBytes() > ours.bytes;
  }

private:
  double theirBytes() const {
    double loss = 0;
    bool isPacked = readsNarrowCodes || (readsCodes && hasBits);
    // Inductor would read each index twice, as we check it first.
    if (isPacked || writesNarrowCodes || looksUpEach)
      loss = losses.packed;
    if ((isPacked && (looksUpEach || (hasBits && joins))) ||
        (writesNarrowCodes && hasBits && slices))
      loss = losses.unpacking;
    if (readsNarrowCodes && reducesIntegers)
      loss = std::max(loss, losses.narrowReduction);
    return loss * chain.largest + idleBytes;
  }

  /// Writing it and reading it back.
  void addCut(Value tensor) { ours += {.launches = 1, .bytes = 2 * costs.bytesOf(tensor)}; }

  void addResult(const Node *node) {
    Value result = node->result();
    isStatic &= llvm::all_of(shapeOf(result), llvm::IsaPred<AffineConstantExpr>);
    if (llvm::any_of(node->users, [&](Node *user) { return chains.frameworkFusesUser(user); }))
      addCut(result);
    if (!llvm::all_of(node->users, [&](Node *user) { return chains.isTaken(user); }))
      writesNarrowCodes |= isNarrowCode(result) && isLarge(result);
  }

  void addInputs(const Node *node) {
    for (Value tensor : node->tensors) {
      const Node *operand = chains.dataflow.producerOf(tensor);
      if (chains.frameworkFusesOperand(operand))
        addCut(tensor);
      if (!chains.isTaken(operand) && isCode(tensor) && isLarge(tensor)) {
        readsCodes = true;
        readsNarrowCodes |= isNarrowCode(tensor);
      }
      if (!reduced.contains(operand))
        continue;
      reduced.insert(node);
      // Our kernel ends at the reduction, and the next one reads the terms again.
      if (isPlainFloat(tensor) && chains.workOf(node) > costs.elementsOf(tensor))
        ours += {.launches = 1, .bytes = costs.bytesOf(node->result())};
    }
  }

  void addWork(const Node *node) {
    joins |= node->has<CatOp, SetSliceOp>() && isLarge(node->result());
    slices |= node->has<SliceOp>();
    for (Operation &op : *NodeOp(node->spelled).getBody()) {
      if (auto elementwise = dyn_cast<ElementwiseOp>(op);
          elementwise && elementwise.isTranscendental())
        ours.bytes += losses.function * chains.workOf(node);
      if (isa<IndexOp, GatherOp>(op))
        looksUpEach |= llvm::any_of(op.getOperands().drop_front(), [&](Value index) {
          return !chain.isNegligible(static_cast<double>(
              chains.dataflow.exampleOf(productOf(shapeOf(index), op.getContext()))));
        });
      if (auto reduce = dyn_cast<ReduceOp>(op)) {
        reduced.insert(node);
        addSearch(node, reduce);
        reducesIntegers |= !isPlainFloat(reduce.getSource()) &&
                           chains.workOf(node) >= kLongRow * costs.elementsOf(node->result());
        ours.bytes += chains.workOf(node) *
                      (reducesColumns(node, reduce) ? losses.columnReduction : losses.reduction);
      }
    }
    if (!node->isView() && !node->has<ReduceOp, IndexOp, GatherOp>())
      for (Value tensor : node->tensors)
        if (crosses(tensor, node->result()))
          ours.bytes += losses.transpose * costs.elementsOf(tensor);
  }

  /// Inductor gives a row's argmax to one block, where we cut a long row of a known size in chunks.
  void addSearch(const Node *node, ReduceOp reduce) {
    constexpr double kLongSearch = 1 << 16, kProcessors = 100;
    double rows = costs.elementsOf(node->result()), terms = chains.workOf(node);
    if (isOnGpu(node) && reduce.findsPosition() && terms >= rows * kLongSearch &&
        rows < kProcessors &&
        llvm::all_of(shapeOf(reduce.getSource()), llvm::IsaPred<AffineConstantExpr>))
      idleBytes += (kProcessors - rows) / rows * costs.bytesOf(reduce.getSource());
  }

  bool isLarge(Value tensor) const { return !chain.isNegligible(costs.elementsOf(tensor)); }

  /// As eager keeps a tensor, from its last dimension to its first. 0 where nothing moves.
  SmallVector<int64_t> stridesOf(Value tensor) const {
    ArrayRef<AffineExpr> shape = shapeOf(tensor);
    DenseI64ArrayAttr repeats = layoutOf(tensor).getRepeats();
    SmallVector<int64_t> order = layoutOf(tensor).orderOf(std::ssize(shape)), strides(shape.size());
    int64_t stride = 1;
    for (int64_t dim : llvm::reverse(order)) {
      int64_t size = chains.dataflow.exampleOf(shape[dim]);
      if (size > 1 && !(repeats && llvm::is_contained(repeats.asArrayRef(), dim)))
        strides[shape.size() - 1 - dim] = std::exchange(stride, stride * size);
    }
    return strides;
  }

  /// Whether the neighbours in each tensor are far apart in the other.
  bool crosses(Value source, Value result) const {
    bool readsFar = false, writesFar = false;
    for (auto [read, written] : llvm::zip(stridesOf(source), stridesOf(result))) {
      readsFar |= written == 1 && read >= kFarStride;
      writesFar |= read == 1 && written >= kFarStride;
    }
    return readsFar && writesFar;
  }

  bool reducesColumns(const Node *node, ReduceOp reduce) const {
    if (node->tensors.empty() || shapeOf(node->tensors.front()) != shapeOf(reduce.getSource()))
      return false;
    SmallVector<int64_t> strides = stridesOf(node->tensors.front());
    return llvm::none_of(reduce.getDims(), [&](int64_t dim) { return strides.rbegin()[dim] == 1; });
  }

  const Chains &chains;
  const CostModel &costs;
  const Chain &chain;
  const Losses &losses;
  /// Beyond one launch that reads the inputs and writes the results.
  Cost ours;
  /// What the processors that Inductor leaves idle could have read.
  double idleBytes = 0;
  /// The reductions, and what is computed from them.
  DenseSet<const Node *> reduced;
  bool isStatic = true;
  /// Of its large tensors.
  bool readsCodes = false, readsNarrowCodes = false, writesNarrowCodes = false;
  bool hasBits = false, joins = false, slices = false, looksUpEach = false, reducesIntegers = false;
};

} // namespace

bool isWorthTaking(const Chains &chains, const Chain &chain) {
  return Comparison(chains, chain).favoursUs();
}

} // namespace fly::graph
