#pragma once

#include "Analysis/IndexEmitter.h"
#include "Dialect/Graph.h"
#include "Import/Pointwise.h"
#include "Import/Sizes.h"
#include "Support/SizeFormula.h"

namespace fly {

/// What the arguments and the size symbols of a `graph.kernel` have become.
struct Bindings {
  Indices symbols;
  /// Sizes that are known, though their symbols are not.
  std::vector<std::pair<SizeFormula, int64_t>> knownSizes;
  /// A tensor, an integer, or the bits of a host scalar.
  DenseMap<Value, Value> arguments;
  /// Of the tensors that are no host scalars.
  DenseMap<Value, Indices> strides;
  /// The first variable id that no size symbol has.
  int64_t firstFreeId = 0;

  Indices shapeOf(Value tensor) const;
};

/// Builds the code for one element of a tensor, by asking its op's operands for the elements that
/// it needs. A view costs nothing: it only changes the index that is asked for.
class ElementImporter {
public:
  ElementImporter(Builder &builder, IndexEmitter &indices, EagerSetting setting,
                  const Bindings &bindings);

  TypedValue element(Value tensor, ArrayRef<IndexExpr> at);

  /// Adds an index argument to `body` for each extent.
  Indices addCounters(Block &body, ArrayRef<IndexExpr> extents);
  SmallVector<Value> emitAll(ArrayRef<IndexExpr> expressions);

  /// Gives a region its indices, and has it yield what is built for them.
  void fill(Region &target, ArrayRef<IndexExpr> extents,
            function_ref<SmallVector<Value>(Indices)> yielded);
  /// Builds in a region, with none of what has been built outside it.
  void inside(Region &target, function_ref<void(Block &)> build);
  /// A counter that no value is bound to yet, and its id.
  std::pair<IndexExpr, int64_t> newCounter(const IndexExpr &extent);

  /// Where an element of the piece goes.
  Indices targetOf(graph::PutOp op, ArrayRef<IndexExpr> at);

  /// In an epilogue: the accumulator that is an element of a product, before bias and rounding.
  std::function<Value(graph::ProductOp, ArrayRef<IndexExpr>)> accumulatorAt;

private:
  struct Request {
    Operation *op;
    ArrayRef<IndexExpr> at;
    Indices shape;
  };

  // ElementImporter.cpp
  TypedValue dispatch(Value tensor, ArrayRef<IndexExpr> at);
  TypedValue argument(Value tensor, ArrayRef<IndexExpr> at);
  TypedValue number(Value value);
  TypedValue pointwise(const Request &request);
  TypedValue import(graph::ConstantOp op, const Request &request);
  TypedValue import(graph::IotaOp op, const Request &request);
  TypedValue import(graph::ReduceOp op, const Request &request);
  TypedValue import(graph::ProductOp op, const Request &request);

  // Movement.cpp
  TypedValue import(graph::ReshapeOp op, const Request &request);
  TypedValue import(graph::PermuteOp op, const Request &request);
  TypedValue import(graph::SliceOp op, const Request &request);
  TypedValue import(graph::FlipOp op, const Request &request);
  TypedValue import(graph::RepeatOp op, const Request &request);
  TypedValue import(graph::UnfoldOp op, const Request &request);
  TypedValue import(graph::BitcastOp op, const Request &request);
  TypedValue import(graph::CatOp op, const Request &request);
  TypedValue import(graph::SetSliceOp op, const Request &request);
  TypedValue import(graph::IndexOp op, const Request &request);
  TypedValue import(graph::GatherOp op, const Request &request);
  template <typename Op>
  Indices indexedAt(Op op, const Request &request, bool wrapsNegative);
  IndexExpr checkedIndex(TypedValue position, const IndexExpr &size, bool wrapsNegative);
  Value isLess(const IndexExpr &left, const IndexExpr &right);
  TypedValue choose(Value condition, function_ref<TypedValue()> onTrue,
                    function_ref<TypedValue()> onFalse);

  IndexExpr sizeOf(graph::SizeAttr size) const {
    return indexOf(size.getValue(), bindings.symbols);
  }
  Indices operandShape(const Request &request, size_t position) const;
  TypedValue operand(const Request &request, size_t position, ArrayRef<IndexExpr> at);
  /// An operand's element, where `at` indexes a shape that the operand is broadcast to.
  TypedValue broadcastOperand(const Request &request, size_t position, ArrayRef<IndexExpr> at);

  Builder &b;
  IndexEmitter &indices;
  EagerSetting setting;
  const Bindings &bindings;
  int64_t nextId;

  /// What has been built, and may be used at the insertion point.
  struct Built {
    std::map<std::pair<void *, std::vector<IndexExpr::Key>>, TypedValue> elements;
    std::map<std::tuple<void *, IndexExpr::Key, bool>, IndexExpr> checkedIndices;
  } built;
};

} // namespace fly
