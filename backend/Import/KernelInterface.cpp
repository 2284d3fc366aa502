#include "Import/KernelInterface.h"

namespace fly {

using graph::dtypeOf, graph::shapeOf;

namespace {

bool picksWeights(graph::KernelOp kernel, graph::ProductOp product) {
  return product.getType().getRank() == 3 && graph::isOne(product.getBatch()) &&
         llvm::any_of(kernel.getOps<graph::IndexOp>(), [&](graph::IndexOp index) {
           return shapeOf(index).take_front() == shapeOf(product).take_front();
         });
}

} // namespace

ShapeFormula formulasOf(ArrayRef<AffineExpr> sizes) {
  auto formulas = llvm::map_range(sizes, formulaOfAffine);
  return {formulas.begin(), formulas.end()};
}

KernelInterface::KernelInterface(graph::KernelOp kernel)
    : device(kernel.getDevice()), fault(kernel.getFault().value_or("")),
      symbolCount(static_cast<int64_t>(kernel.getSymbols())),
      integerCount(std::ssize(kernel.getIntegers())) {
  llvm::SetVector<ArrayRef<AffineExpr>> distinct;
  for (Value tensor : kernel.getTensors()) {
    inputs.push_back({&dtypeOf(tensor), formulasOf(shapeOf(tensor)), kernel.isHostScalar(tensor)});
    // The length of a cache is no reason for another kernel.
    if (llvm::none_of(tensor.getUsers(), [&](Operation *user) {
          auto put = dyn_cast<graph::PutOp>(user);
          return put && put.getSource() == tensor;
        }))
      distinct.insert(shapeOf(tensor));
  }
  for (auto [position, result] : llvm::enumerate(kernel.getYielded())) {
    outputs.push_back({&dtypeOf(result), kernel.getOrder(position).vec(),
                       formulasOf(shapeOf(graph::storedFor(result)))});
    if (auto put = result.getDefiningOp<graph::PutOp>())
      outputs.back().overwrites = cast<BlockArgument>(put.getSource()).getArgNumber();
  }
  for (Operation &op : kernel.getBody()->without_terminator()) {
    if (graph::isTensor(op.getResult(0)) && !isa<graph::PutOp>(op))
      distinct.insert(shapeOf(op.getResult(0)));
    if (isa<graph::IndexOp, graph::GatherOp>(op))
      tables.push_back(formulasOf(shapeOf(op.getOperand(0))));
  }
  llvm::append_range(shapes, llvm::map_range(distinct, formulasOf));
  for (graph::ProductOp op : kernel.getOps<graph::ProductOp>()) {
    bool widens = (product && product->widens) || dtypeOf(op) != dtypeOf(op.getLhs());
    SizeFormula rows = formulaOfAffine(op.getRows());
    bool picks = picksWeights(kernel, op);
    product = {formulaOfAffine(picks ? shapeOf(op).front() : op.getBatch()),
               product ? product->rows + rows : rows,
               formulaOfAffine(op.getDepth()),
               &dtypeOf(op.getLhs()),
               widens,
               picks,
               op.getNarrow()};
  }
  for (graph::AttentionOp op : kernel.getOps<graph::AttentionOp>()) {
    ArrayRef<AffineExpr> queries = shapeOf(op.getQueries()), values = shapeOf(op.getValues());
    attention = {formulaOfAffine(queries[0] * queries[1]),
                 formulaOfAffine(values[2]),
                 *graph::constantOf(queries[2]),
                 *graph::constantOf(queries[3]),
                 *graph::constantOf(values[3]),
                 &dtypeOf(op.getQueries())};
  }
}

} // namespace fly
