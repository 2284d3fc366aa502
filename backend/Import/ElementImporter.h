#pragma once

#include "Analysis/IndexEmitter.h"
#include "Import/Pointwise.h"

namespace fly {

/// The kernel arguments and sizes that a region's nodes refer to.
struct RegionBindings {
  Indices symbols;
  /// By node: a tensor, or the bits of a host scalar.
  DenseMap<int64_t, Value> inputs;
  DenseMap<int64_t, Indices> strides;
  SmallVector<Value> integers;
  /// The first variable id that no size symbol has.
  int64_t firstFreeId = 0;
  int64_t batch = 0;

  IndexExpr size(const SizeFormula &formula) const;
  Indices shape(const RegionNode &node) const;
};

/// Builds the code for one element of a node, by asking its operands for the elements that it
/// needs. A view costs nothing: it only changes the index that is asked for.
class ElementImporter {
public:
  ElementImporter(Builder &builder, IndexEmitter &indices, const RegionGraph &region,
                  const RegionBindings &bindings);

  TypedValue element(int64_t node, ArrayRef<IndexExpr> at);

  /// Adds an index argument to `body` for each extent.
  Indices addCounters(Block &body, ArrayRef<IndexExpr> extents);
  SmallVector<Value> emitAll(ArrayRef<IndexExpr> expressions);

  /// Builds one `fly.contract` for products of one shape that share their activations. `epilogue`
  /// stores the outputs at an index, where the products' elements are their accumulators.
  void contract(ArrayRef<int64_t> products, function_ref<void(Indices)> epilogue);

private:
  struct Request {
    const RegionNode &node;
    int64_t id;
    ArrayRef<IndexExpr> at;
    Indices shape;
  };
  using Handler = TypedValue (ElementImporter::*)(const Request &);
  static Handler handlerFor(StringRef op);

  // ElementImporter.cpp
  TypedValue input(const Request &request);
  TypedValue hostScalar(const Request &request);
  TypedValue constant(const Request &request);
  TypedValue empty(const Request &request);
  TypedValue iota(const Request &request);
  TypedValue pointwise(const Request &request);
  TypedValue reduce(const Request &request);
  TypedValue matrixProduct(const Request &request);
  /// Gives a region its indices, and has it yield what is built for them.
  void fill(Region &target, ArrayRef<IndexExpr> extents,
            function_ref<SmallVector<Value>(Indices)> yielded);
  TypedValue number(const RegionOperand &operand);
  bool isWhole(const RegionOperand &operand);

  // Movement.cpp
  TypedValue reshape(const Request &request);
  TypedValue permute(const Request &request);
  TypedValue slice(const Request &request);
  TypedValue flip(const Request &request);
  TypedValue repeat(const Request &request);
  TypedValue unfold(const Request &request);
  TypedValue bitcast(const Request &request);
  TypedValue cat(const Request &request);
  TypedValue setSlice(const Request &request);
  TypedValue index(const Request &request);
  TypedValue gather(const Request &request);
  IndexExpr checkedIndex(TypedValue position, const IndexExpr &size, bool wrapsNegative);
  Value isLess(const IndexExpr &left, const IndexExpr &right);
  TypedValue choose(Value condition, function_ref<TypedValue()> onTrue,
                    function_ref<TypedValue()> onFalse);

  Indices operandShape(const Request &request, size_t position) const;
  TypedValue operand(const Request &request, size_t position, ArrayRef<IndexExpr> at);
  /// An operand's element, where `at` indexes a shape that the operand is broadcast to.
  TypedValue broadcastOperand(const Request &request, size_t position, ArrayRef<IndexExpr> at);

  Builder &b;
  IndexEmitter &indices;
  const RegionGraph &region;
  const RegionBindings &bindings;
  int64_t nextId;
  DenseMap<int64_t, bool> wholeNodes;
  DenseMap<int64_t, Value> accumulators;

  /// What has been built, and may be used at the insertion point.
  struct Built {
    std::map<std::pair<int64_t, std::vector<IndexExpr::Key>>, TypedValue> elements;
    std::map<std::tuple<void *, IndexExpr::Key, bool>, IndexExpr> checkedIndices;
  } built;
};

} // namespace fly
