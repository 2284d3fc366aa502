#include "Fusion/Outliner.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringExtras.h"

namespace fly::graph {
namespace {

/// The shape in which each root is stored. That of a `graph.put` is its source's.
SmallVector<ArrayRef<AffineExpr>> shapesOfRoots(const Group &group) {
  SmallVector<ArrayRef<AffineExpr>> shapes;
  for (auto [count, shape] : group.sections)
    shapes.append(count, shape);
  shapes.resize(group.roots.size(), shapeOf(group.roots.front()->result()));
  for (auto [root, shape] : llvm::zip_equal(group.roots, shapes))
    if (root->has<PutOp>())
      shape = shapeOf(root->result());
  return shapes;
}

LayoutAttr layoutOfRoot(Node *root, ArrayRef<AffineExpr> shape) {
  LayoutAttr own = root->spelled.getLayout();
  if (root->has<PutOp>())
    return own;
  bool fits = shapeOf(root->result()) == shape;
  return LayoutAttr::get(own.getContext(), own.getDevice(),
                         fits ? own.getOrder() : DenseI64ArrayAttr(), false, {});
}

/// What the opened ops among the nodes say of an index out of range.
std::string faultOf(ArrayRef<Node *> nodes) {
  llvm::SetVector<StringRef> faults;
  for (Node *node : nodes)
    if (node->spelled.getFault() && node->has<IndexOp, GatherOp>())
      faults.insert(*node->spelled.getFault());
  return llvm::join(faults, ", or ");
}

KernelOp emptyKernel(FuncOp function, const Group &group) {
  OpBuilder b(function.getContext());
  SmallVector<Attribute> orders;
  for (auto [root, shape] : llvm::zip_equal(group.roots, shapesOfRoots(group)))
    orders.push_back(b.getDenseI64ArrayAttr(layoutOfRoot(root, shape).orderOf(std::ssize(shape))));
  NodeOp first = group.roots.front()->spelled;
  auto kernel = KernelOp::create(b, first.getLoc(), "kernel", first.getLayout().getDevice(),
                                 b.getArrayAttr(orders), 0, function.getDefaultFloat(),
                                 DenseI64ArrayAttr(), StringAttr(), DenseI64ArrayAttr());
  if (std::string fault = faultOf(group.sortedNodes()); !fault.empty())
    kernel.setFault(fault);
  if (group.sections.size() > 1)
    kernel.setSections(llvm::map_to_vector(
        group.sections, [](const Group::Section &each) -> int64_t { return each.roots; }));
  return kernel;
}

/// Fills a kernel with copies of its nodes' ops. Like groups give like kernels, whatever their
/// function's other symbols and values are.
class KernelWriter {
public:
  KernelWriter(FuncOp function, const Group &group)
      : kernel(emptyKernel(function, group)), b(kernel.getContext()) {
    b.setInsertionPointToStart(&kernel.getBodyRegion().emplaceBlock());
    for (Node *node : group.sortedNodes()) {
      for (Operation &op : node->spelled.getBody()->without_terminator())
        copy(op);
      values.map(node->result(), values.lookup(node->spelled.getYielded().front()));
    }
    SmallVector<Value> results;
    for (auto [root, shape] : llvm::zip_equal(group.roots, shapesOfRoots(group))) {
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

  /// It is in no module yet.
  KernelOp kernel;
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
    llvm::SetVector<Value> targets, outer;
    for (Value result : kernel.getYielded())
      if (auto put = result.getDefiningOp<PutOp>())
        targets.insert(put.getSource());
    auto addOperands = [&](bool tensors) {
      for (Operation &op : *kernel.getBody())
        for (Value operand : op.getOperands())
          if (!isInside(operand) && isTensor(operand) == tensors && !targets.contains(operand))
            outer.insert(operand);
    };
    addOperands(/*tensors=*/true);
    outer.insert_range(targets);
    addOperands(/*tensors=*/false);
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

  OpBuilder b;
  IRMapping values;
  DenseMap<Attribute, Value> numbers;
  DenseMap<AffineExpr, AffineExpr> ownSymbols;
  Value activations;
};

/// Gives the value that stands for each root.
SmallVector<Value> outline(FuncOp function, const Group &group, const Twine &name) {
  KernelWriter writer(function, group);
  writer.kernel.setSymName(name.str());
  OpBuilder b(function);
  b.insert(writer.kernel);

  SmallVector<Type> types;
  SmallVector<Attribute> layouts;
  SmallVector<int64_t> ids, replaces;
  for (auto [root, shape] : llvm::zip_equal(group.roots, shapesOfRoots(group))) {
    NodeOp node = root->spelled;
    types.push_back(node.getType().with(shape));
    layouts.push_back(layoutOfRoot(root, shape));
    ids.push_back(node.getIdAttr().getInt());
    replaces.push_back(shapeOf(node) == shape && !node.getInner() ? ids.back() : -1);
  }
  llvm::SetVector<int64_t> sources;
  for (Node *node : group.sortedNodes())
    sources.insert(node->spelled.getIdAttr().getInt());
  b.setInsertionPoint(group.roots.front()->op);
  auto launch = LaunchOp::create(b, writer.kernel.getLoc(), types, writer.kernel.getSymName(),
                                 writer.inputs, writer.symbols.getArrayRef(),
                                 b.getArrayAttr(layouts), ids, replaces, sources.getArrayRef());
  SmallVector<Value> results(launch.getResults());
  for (auto [root, result] : llvm::zip_equal(group.roots, results))
    if (NodeOp node = root->spelled; result.getType() != node.getType())
      result = createNode(b, node, node.getInner(), [&](ImplicitLocOpBuilder &inside) {
        return ReshapeOp::create(inside, node.getType(), result);
      });
  return results;
}

} // namespace

OwningOpRef<KernelOp> draftKernel(FuncOp function, const Group &group) {
  return KernelWriter(function, group).kernel;
}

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
