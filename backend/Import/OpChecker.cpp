#include "Import/OpChecker.h"

#include "Import/Pointwise.h"

namespace fly {
namespace {

using graph::dtypeOf, graph::Function;

/// Whether every finite value of the result is a whole number.
bool givesWhole(Operation *op, bool operandsAreWhole) {
  if (auto number = dyn_cast<graph::NumberOp>(op)) {
    auto real = dyn_cast<FloatAttr>(number.getValue());
    return !real || real.getValue().isInteger();
  }
  if (isa<graph::EmptyOp>(op))
    return true;
  bool keepsWhole = !isa<graph::ConstantOp, graph::BitcastOp, graph::ReduceOp, graph::ProductOp,
                         graph::AttentionOp>(op);
  if (auto elementwise = dyn_cast<graph::ElementwiseOp>(op)) {
    auto isOneOf = [&](std::initializer_list<Function> functions) {
      return llvm::is_contained(functions, elementwise.getFunction());
    };
    if (isOneOf({Function::floor_, Function::ceil_, Function::round_, Function::trunc_}))
      return true;
    keepsWhole = isOneOf({Function::add_, Function::sub_, Function::mul_, Function::neg_,
                          Function::abs_, Function::where_, Function::minimum_, Function::maximum_,
                          Function::clamp_min_, Function::clamp_max_});
  }
  return keepsWhole && operandsAreWhole && dtypeOf(op->getResult(0)).isFloat();
}

bool isEmpty(Value tensor) {
  return llvm::any_of(graph::shapeOf(tensor),
                      [](AffineExpr size) { return graph::constantOf(size) == 0; });
}

} // namespace

void OpChecker::check(graph::NodeOp node) {
  llvm::SmallDenseSet<Value> wholeInside;
  auto isWhole = [&](Value value) {
    return dtypeOf(value).isIntegral() || wholeInside.contains(value) || wholeNodes.contains(value);
  };
  for (Operation &op : node.getBody()->without_terminator()) {
    bool operandsAreWhole = llvm::all_of(op.getOperands(), isWhole);
    auto elementwise = dyn_cast<graph::ElementwiseOp>(op);
    if (elementwise && elementwise.getFunction() == Function::exp2_ && operandsAreWhole)
      elementwise.setFunction(Function::exp2_whole_);
    if (elementwise || isa<graph::ConvertOp>(op))
      tryImport(&op);
    if (auto reduce = dyn_cast<graph::ReduceOp>(op)) {
      const DType &source = dtypeOf(reduce.getSource());
      bool converts = !reduce.findsPosition() && source.kind != DType::Kind::Packed;
      if (const DType &dtype = converts ? dtypeOf(reduce) : source; dtype.kind > DType::Kind::Float)
        unsupported("{0} has no arithmetic", dtype.name);
    }
    if (isa<graph::IndexOp, graph::GatherOp>(op) && isEmpty(op.getOperand(0)) &&
        !isEmpty(op.getResult(0)))
      unsupported("it indexes an empty dimension");
    if (givesWhole(&op, operandsAreWhole))
      wholeInside.insert(op.getResult(0));
  }
  if (isWhole(node.getYielded().front()))
    wholeNodes.insert(node);
}

/// The rules are the importer's alone, so it is asked, with values that stand for any.
void OpChecker::tryImport(Operation *op) {
  auto elementwise = dyn_cast<graph::ElementwiseOp>(op);
  SmallVector<intptr_t> key = {elementwise ? static_cast<intptr_t>(elementwise.getFunction()) : -1,
                               reinterpret_cast<intptr_t>(&dtypeOf(op->getResult(0)))};
  for (Value operand : op->getOperands())
    key.append({reinterpret_cast<intptr_t>(&dtypeOf(operand)),
                static_cast<intptr_t>(PointwiseOperand::rankOf(operand))});
  if (imported.contains(key))
    return;
  Block scratch;
  Builder b(op->getLoc(), op->getContext());
  b.setInsertionPointToStart(&scratch);
  SmallVector<PointwiseOperand, 3> operands;
  for (Value operand : op->getOperands()) {
    const DType &dtype = dtypeOf(operand);
    operands.push_back({{scratch.addArgument(valueType(dtype, b.getContext()), b.getLoc()), &dtype},
                        PointwiseOperand::rankOf(operand)});
  }
  importPointwise(b, {.onGpu = false, .defaultFloat = &defaultFloat}, op, operands);
  imported.insert(key);
}

} // namespace fly
