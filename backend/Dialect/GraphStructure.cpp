// The verifiers of the ops that hold tensor ops.
#include "Dialect/Graph.h"

namespace fly::graph {
namespace {

bool isOrder(ArrayRef<int64_t> order, int64_t rank) {
  return std::ranges::is_permutation(order, llvm::to_vector(llvm::seq(rank)));
}

LogicalResult verifyLayout(Operation *op, LayoutAttr layout, TensorType type) {
  auto exists = [&](int64_t dim) { return dim >= 0 && dim < type.getRank(); };
  if (isOrder(layout.orderOf(type.getRank()), type.getRank()) &&
      (!layout.getRepeats() || llvm::all_of(layout.getRepeats().asArrayRef(), exists)))
    return success();
  return op->emitOpError("has a layout that does not fit ") << type;
}

/// Every symbol inside `holder` must be one of the first `count`.
LogicalResult verifySymbols(Operation *holder, size_t count) {
  bool fits = true;
  auto visitSize = [&](AffineExpr size) {
    size.walk([&](AffineExpr part) {
      auto symbol = dyn_cast<AffineSymbolExpr>(part);
      fits &= !symbol || symbol.getPosition() < count;
    });
  };
  llvm::SmallDenseSet<Type, 32> types;
  types.insert_range(holder->getRegion(0).getArgumentTypes());
  holder->walk([&](Operation *op) {
    types.insert_range(op->getResultTypes());
    if (isa<SliceOp, SetSliceOp, UnfoldOp>(op))
      for (NamedAttribute attribute : op->getAttrDictionary())
        if (auto size = dyn_cast<SizeAttr>(attribute.getValue()))
          visitSize(size.getValue());
  });
  for (Type type : types)
    if (auto tensor = dyn_cast<TensorType>(type))
      llvm::for_each(tensor.getSizes(), visitSize);
  return fits ? success() : holder->emitOpError("has only ") << count << " size symbols";
}

template <typename Op>
LogicalResult verifyCommon(Op op) {
  if (op.getBody()->empty() || !isa<YieldOp>(op.getBody()->back()))
    return op.emitOpError("must end in graph.yield");
  if constexpr (!std::is_same_v<Op, NodeOp>)
    if (llvm::none_of(DType::all(), [&](const DType &dtype) {
          return dtype.isFloat() && op.getDefaultFloat() == StringRef(dtype.name);
        }))
      return op.emitOpError("needs a float dtype as its default_float");
  return success();
}

LogicalResult verifyProducts(KernelOp kernel) {
  ProductOp first;
  DenseSet<Value> afterProduct;
  for (Operation &op : kernel.getBody()->without_terminator()) {
    bool follows = llvm::any_of(op.getOperands(),
                                [&](Value operand) { return afterProduct.contains(operand); });
    if (follows && isa<ProductOp, ReduceOp, IndexOp, GatherOp>(op))
      return op.emitOpError("cannot follow a product in its kernel");
    auto product = dyn_cast<ProductOp>(op);
    if (follows || product)
      afterProduct.insert(op.getResult(0));
    if (!product)
      continue;
    if (!product.getWeight() || !product.getWeightOrder())
      return product.emitOpError("needs a weight and a weight_order in a kernel");
    first = first ? first : product;
    if (product.getWeightSide() != first.getWeightSide() ||
        product.getActivations() != first.getActivations())
      return product.emitOpError("must share the activations of the kernel's first product");
  }
  return success();
}

LogicalResult verifySections(KernelOp kernel) {
  if (std::optional<ArrayRef<int64_t>> counts = kernel.getSections())
    if (llvm::any_of(*counts, [](int64_t count) { return count < 1; }) ||
        llvm::sum_of(*counts) != std::ssize(kernel.getYielded()))
      return kernel.emitOpError("must have each result in one section");
  for (OperandRange results : kernel.getResultsBySection())
    for (Value result : results)
      if (!isTensor(result) || shapeOf(storedFor(result)) != shapeOf(storedFor(results.front())))
        return kernel.emitOpError("must give tensors of one shape in each section");
  for (AttentionOp attention : kernel.getOps<AttentionOp>())
    if (!attention->hasOneUse() || !llvm::equal(kernel.getYielded(), attention->getResults()))
      return attention.emitOpError("must be its kernel's only result");
  for (PutOp put : kernel.getOps<PutOp>())
    if (!put->hasOneUse() || !isa<YieldOp>(*put->user_begin()) ||
        !isa<BlockArgument>(put.getSource()) || !put.getSource().hasOneUse())
      return put.emitOpError("must be a result, and write an argument that nothing else reads");
  return success();
}

} // namespace

LogicalResult FuncOp::verifyRegions() {
  if (failed(verifyCommon(*this)))
    return failure();
  if (!getExamples())
    return success();
  if (getBody()->getNumArguments() > 0)
    return emitOpError("must take its inputs as opaque ops");
  return verifySymbols(*this, getExamples()->size());
}

LogicalResult NodeOp::verifyRegions() {
  if (failed(verifyCommon(*this)))
    return failure();
  if (getBody()->getNumArguments() > 0 || getYielded().size() != 1 ||
      getYielded().front().getParentBlock() != getBody() ||
      getYielded().front().getType() != getType())
    return emitOpError("must yield one value of its own, of its result's type");
  if (getInner() && !getOpened())
    return emitOpError("is inner, so it must be opened");
  return verifyLayout(*this, getLayout(), getType());
}

LogicalResult OpaqueOp::verify() {
  if (isTensor(getResult()) != getLayout().has_value())
    return emitOpError("must have a layout exactly if it gives a tensor");
  return getLayoutAttr() ? verifyLayout(*this, getLayoutAttr(), typeOf(getResult())) : success();
}

LogicalResult CallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto callee = symbols.lookupNearestSymbolFrom<FuncOp>(*this, getCalleeAttr());
  if (!callee || !callee->isBeforeInBlock((*this)->getParentOp()))
    return emitOpError("must call an earlier function");
  if (!llvm::equal(getOperandTypes(), callee.getBody()->getArgumentTypes()) ||
      !llvm::equal(getResultTypes(), callee.getYielded().getTypes()))
    return emitOpError("must have the types of ") << getCalleeAttr();
  return getIds().size() == getNumResults() ? success()
                                            : emitOpError("needs an id for each result");
}

Block::BlockArgListType KernelOp::getTensors() {
  return getBody()->getArguments().take_front(llvm::count_if(getBody()->getArguments(), isTensor));
}

Block::BlockArgListType KernelOp::getIntegers() {
  return getBody()->getArguments().drop_front(getTensors().size());
}

bool KernelOp::isHostScalar(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  return argument && getHostScalars() &&
         llvm::is_contained(*getHostScalars(), int64_t(argument.getArgNumber()));
}

ArrayRef<int64_t> KernelOp::getOrder(size_t result) {
  return cast<DenseI64ArrayAttr>(getOrders()[result]);
}

SmallVector<OperandRange> KernelOp::getResultsBySection() {
  OperandRange rest = getYielded();
  if (!getSections())
    return {rest};
  SmallVector<OperandRange> sections;
  for (int64_t count : getSectionsAttr().asArrayRef()) {
    sections.push_back(rest.take_front(count));
    rest = rest.drop_front(count);
  }
  return sections;
}

LogicalResult KernelOp::verifyRegions() {
  if (failed(verifyCommon(*this)))
    return failure();
  if (!llvm::all_of(getIntegers(), [](Value each) { return each.getType().isSignlessInteger(64); }))
    return emitOpError("must take tensors and then i64 values");
  for (int64_t position : getHostScalars().value_or(ArrayRef<int64_t>()))
    if (position < 0 || position >= std::ssize(getTensors()) ||
        !shapeOf(getTensors()[position]).empty())
      return emitOpError("has a host scalar that is no 0-dim argument");
  if (getYielded().empty() || getYielded().size() != getOrders().size())
    return emitOpError("needs results, and an order for each");
  if (failed(verifySections(*this)))
    return failure();
  for (auto [position, result] : llvm::enumerate(getYielded()))
    if (!isOrder(getOrder(position), typeOf(result).getRank()))
      return emitOpError("has an order that does not fit ") << result.getType();
  return failed(verifySymbols(*this, getSymbols())) ? failure() : verifyProducts(*this);
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getCalleeAttr());
  if (!kernel)
    return emitOpError("must name a kernel");
  if (getNumOperands() != kernel.getBody()->getNumArguments() ||
      getSymbols().size() != kernel.getSymbols())
    return emitOpError("must pass the arguments and size symbols of ") << getCalleeAttr();
  size_t count = kernel.getYielded().size();
  if (getNumResults() != count || getLayouts().size() != count || getIds().size() != count ||
      getReplaces().size() != count)
    return emitOpError("needs a result, a layout, an id and what it replaces for each result of ")
           << getCalleeAttr();
  return success();
}

} // namespace fly::graph
