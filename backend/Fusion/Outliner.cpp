#include "Fusion/Outliner.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringExtras.h"

namespace fly::graph {
namespace {

/// Fills a kernel with copies of its nodes' ops. Like groups give like kernels, whatever their
/// function's other symbols and values are.
class KernelWriter {
public:
  KernelWriter(KernelOp kernel, const Group &group)
      : kernel(kernel), group(group), b(kernel.getContext()) {
    b.setInsertionPointToStart(&kernel.getBodyRegion().emplaceBlock());
  }

  void write(ArrayRef<Node *> nodes, ArrayRef<AffineExpr> shape) {
    for (Node *node : nodes) {
      for (Operation &op : node->spelled.getBody()->without_terminator())
        copy(op);
      values.map(node->result(), values.lookup(node->spelled.getYielded().front()));
    }
    SmallVector<Value> results;
    for (Node *root : group.roots) {
      Value result = values.lookup(root->result());
      if (shapeOf(root->result()) != shape)
        result = reshaped(result, typeOf(result).with(shape), root->op->getLoc());
      results.push_back(result);
    }
    YieldOp::create(b, kernel.getLoc(), results);
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*kernel.getBody())))
      if (!isa<YieldOp>(op) && op.use_empty())
        op.erase();
    addArguments();
    renumberSymbols();
  }

  /// The function's values and symbols that the kernel's own stand for.
  SmallVector<Value> inputs;
  llvm::SetVector<int64_t> symbols;

private:
  bool isInside(Value value) { return value.getParentBlock() == kernel.getBody(); }

  Value reshaped(Value source, TensorType type, Location location) {
    if (auto earlier = source.getDefiningOp<ReshapeOp>())
      source = earlier.getSource();
    // A host scalar stops being one when an op has read it.
    if (source.getType() == type && (isInside(source) || type.getRank() > 0))
      return source;
    return ReshapeOp::create(b, location, type, source);
  }

  void copy(Operation &op) {
    Value result = op.getResult(0), source;
    if (isa<ReshapeOp, ConvertOp>(op))
      source = values.lookupOrDefault(op.getOperand(0));
    if (auto number = dyn_cast<NumberOp>(op)) {
      Value &known = numbers[number.getValue()];
      values.map(result, known = known ? known : b.clone(op)->getResult(0));
    } else if (isa<ReshapeOp>(op) || (source && source.getType() == result.getType())) {
      values.map(result, reshaped(source, typeOf(result), op.getLoc()));
    } else if (auto product = dyn_cast<ProductOp>(b.clone(op, values))) {
      // Fusion has shown that they are equal.
      activations = activations ? activations : product.getActivations();
      product.setOperand(1 - product.getWeightSide(), activations);
    }
  }

  void addArguments() {
    llvm::SetVector<Value> outer;
    for (bool tensors : {true, false})
      for (Operation &op : *kernel.getBody())
        for (Value operand : op.getOperands())
          if (!isInside(operand) && isTensor(operand) == tensors)
            outer.insert(operand);
    IRMapping arguments;
    SmallVector<int64_t> hostScalars;
    for (auto [position, value] : llvm::enumerate(outer)) {
      arguments.map(value, kernel.getBody()->addArgument(value.getType(), b.getUnknownLoc()));
      if (isTensor(value) && layoutOf(value).getDevice() != kernel.getDeviceAttr())
        hostScalars.push_back(static_cast<int64_t>(position));
    }
    for (Operation &op : *kernel.getBody())
      for (OpOperand &operand : op.getOpOperands())
        operand.set(arguments.lookupOrDefault(operand.get()));
    if (!hostScalars.empty())
      kernel.setHostScalars(hostScalars);
    inputs.assign(outer.begin(), outer.end());
  }

  AffineExpr renumbered(AffineExpr size) {
    size.walk([&](AffineExpr part) {
      if (auto symbol = dyn_cast<AffineSymbolExpr>(part); symbol && !ownSymbols.contains(part)) {
        ownSymbols[part] = b.getAffineSymbolExpr(symbols.size());
        symbols.insert(symbol.getPosition());
      }
    });
    return size.replace(ownSymbols);
  }

  void renumberSymbols() {
    DenseMap<Type, Type> types;
    auto retype = [&](Value value) {
      if (!isTensor(value))
        return;
      Type &type = types[value.getType()];
      if (!type)
        type = typeOf(value).with(
            llvm::map_to_vector(shapeOf(value), [&](AffineExpr size) { return renumbered(size); }));
      value.setType(type);
    };
    llvm::for_each(kernel.getBody()->getArguments(), retype);
    for (Operation &op : kernel.getBody()->without_terminator()) {
      retype(op.getResult(0));
      if (isa<SliceOp, SetSliceOp, UnfoldOp>(op))
        for (NamedAttribute attribute : op.getAttrDictionary())
          if (auto size = dyn_cast<SizeAttr>(attribute.getValue()))
            op.setAttr(attribute.getName(),
                       SizeAttr::get(b.getContext(), renumbered(size.getValue())));
    }
    kernel.setSymbols(symbols.size());
  }

  KernelOp kernel;
  const Group &group;
  OpBuilder b;
  IRMapping values;
  DenseMap<Attribute, Value> numbers;
  DenseMap<AffineExpr, AffineExpr> ownSymbols;
  Value activations;
};

/// What the opened ops among the nodes say of an index out of range.
std::string faultOf(ArrayRef<Node *> nodes) {
  llvm::SetVector<StringRef> faults;
  for (Node *node : nodes)
    if (node->spelled.getFault() && node->has<IndexOp, GatherOp>())
      faults.insert(*node->spelled.getFault());
  return llvm::join(faults, ", or ");
}

/// Gives the value that stands for each root.
SmallVector<Value> outline(FuncOp function, const Group &group, const Twine &name) {
  SmallVector<Node *> nodes = group.sortedNodes();
  NodeOp first = group.roots.front()->spelled;
  const auto *product = llvm::find_if(nodes, [](const Node *node) { return node->product; });
  ArrayRef<AffineExpr> shape =
      shapeOf(product == nodes.end() ? first.getResult() : (*product)->result());

  OpBuilder b(function);
  SmallVector<Type> types;
  SmallVector<Attribute> orders, layouts;
  SmallVector<int64_t> ids, replaces;
  for (Node *root : group.roots) {
    NodeOp node = root->spelled;
    bool fits = shapeOf(node) == shape;
    LayoutAttr layout = node.getLayout();
    layout = LayoutAttr::get(b.getContext(), layout.getDevice(),
                             fits ? layout.getOrder() : DenseI64ArrayAttr(), false, {});
    types.push_back(node.getType().with(shape));
    layouts.push_back(layout);
    orders.push_back(b.getDenseI64ArrayAttr(layout.orderOf(std::ssize(shape))));
    ids.push_back(node.getIdAttr().getInt());
    replaces.push_back(fits && !node.getInner() ? ids.back() : -1);
  }
  auto kernel = KernelOp::create(b, first.getLoc(), name.str(), first.getLayout().getDevice(),
                                 b.getArrayAttr(orders), 0, function.getDefaultFloat(),
                                 DenseI64ArrayAttr(), StringAttr(), DenseI64ArrayAttr());
  if (std::string fault = faultOf(nodes); !fault.empty())
    kernel.setFault(fault);
  KernelWriter writer(kernel, group);
  writer.write(nodes, shape);

  llvm::SetVector<int64_t> sources;
  for (Node *node : nodes)
    sources.insert(node->spelled.getIdAttr().getInt());
  b.setInsertionPoint(first);
  auto launch = LaunchOp::create(b, first.getLoc(), types, kernel.getSymName(), writer.inputs,
                                 writer.symbols.getArrayRef(), b.getArrayAttr(layouts), ids,
                                 replaces, sources.getArrayRef());
  SmallVector<Value> results(launch.getResults());
  for (auto [root, result] : llvm::zip_equal(group.roots, results))
    if (NodeOp node = root->spelled; result.getType() != node.getType())
      result = createNode(b, node, node.getInner(), [&](ImplicitLocOpBuilder &inside) {
        return ReshapeOp::create(inside, node.getType(), result);
      });
  return results;
}

} // namespace

NodeOp createNode(OpBuilder &builder, NodeOp like, bool inner,
                  function_ref<Value(ImplicitLocOpBuilder &)> spell) {
  auto node = NodeOp::create(builder, like.getLoc(), like.getType(), like.getId(),
                             like.getLayout().rowMajor(), ValueRange(), /*view=*/false,
                             /*opened=*/true, inner, like.getPhase(), like.getFaultAttr());
  Block &body = node.getBodyRegion().emplaceBlock();
  auto inside = ImplicitLocOpBuilder::atBlockEnd(like.getLoc(), &body);
  Value result = spell(inside);
  node.setView(llvm::all_of(body, llvm::IsaPred<ReshapeOp>));
  YieldOp::create(inside, result);
  node.getResult().setType(typeOf(result));
  return node;
}

void outlineKernels(FuncOp function, ArrayRef<Group> groups) {
  size_t count = llvm::range_size(function->getParentOfType<ModuleOp>().getOps<KernelOp>());
  SmallVector<std::pair<Value, Value>> replacements;
  for (const Group &group : groups) {
    SmallVector<Value> results = outline(function, group, "kernel" + Twine(count++));
    for (auto [root, result] : llvm::zip_equal(group.roots, results))
      replacements.emplace_back(root->result(), result);
  }
  for (auto [root, result] : replacements)
    root.replaceAllUsesWith(result);
  tidy(function);
}

} // namespace fly::graph
