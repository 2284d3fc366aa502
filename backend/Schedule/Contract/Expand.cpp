// A product that no schedule of its own takes is a map of sums, which is slower but always right.
#include "Schedule/Contract/Product.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

/// What the region yields for these arguments.
SmallVector<Value> inlineRegion(Builder &b, Region &region, ValueRange arguments) {
  IRMapping mapping;
  mapping.map(region.getArguments(), arguments);
  for (Operation &op : region.front().without_terminator())
    b.clone(op, mapping);
  return llvm::map_to_vector(region.front().getTerminator()->getOperands(),
                             [&](Value value) { return mapping.lookupOrDefault(value); });
}

Value widened(Builder &b, Value operand, Type storage) {
  if (isa<IntegerType>(storage))
    return b.resize(operand, 32, /*isSigned=*/!storage.isUnsignedInteger());
  return storage.isF32() ? operand : arith::ExtFOp::create(b, b.getF32Type(), operand);
}

Value emitSum(Builder &b, ContractOp op, BlockArgument accumulator, ValueRange at) {
  Type type = accumulator.getType();
  APInt depth;
  bool isLong = type.isF32() && (!matchPattern(op.getK(), m_ConstantInt(&depth)) ||
                                 depth.sgt(longestChain(op.getLhsType())));
  auto sum = ReduceOp::create(b, isLong ? b.getF64Type() : type, ReduceKind::Sum,
                              /*position=*/false, op.getK());
  Block &body = sum.getBodyRegion().emplaceBlock();
  Value k = body.addArgument(b.getIndexType(), b.getLoc());
  b.setInsertionPointToStart(&body);
  Value activation =
      widened(b, inlineRegion(b, op.getLhs(), {at[0], at[1], k}).front(), op.getLhsType());
  SmallVector<Value> weights = inlineRegion(b, op.getRhs(), {at[0], at[2], k});
  Value weight =
      widened(b, weights[accumulator.getArgNumber() - ContractOp::kIndices], op.getRhsType());
  Value term =
      type.isF32() ? b.binary<arith::MulFOp>(activation, weight) : b.mul(activation, weight);
  YieldOp::create(b, isLong ? arith::ExtFOp::create(b, sum.getType(), term).getResult() : term);
  b.setInsertionPointAfter(sum);
  return isLong ? arith::TruncFOp::create(b, type, sum).getResult() : sum.getResult();
}

} // namespace

void expandContract(ContractOp op) {
  Builder b(op);
  Block &body = MapOp::create(b, extentsOf(op.getEpilogue())).getBodyRegion().emplaceBlock();
  SmallVector<Value> arguments;
  while (arguments.size() < ContractOp::kIndices)
    arguments.push_back(body.addArgument(b.getIndexType(), b.getLoc()));
  b.setInsertionPointToStart(&body);
  for (BlockArgument accumulator : op.getAccumulators())
    arguments.push_back(emitSum(b, op, accumulator, body.getArguments()));
  Value anyTerm = b.integer(b.getIndexType(), 0);
  llvm::append_range(arguments, llvm::drop_begin(inlineRegion(
                                    b, op.getLhs(), {arguments[0], arguments[1], anyTerm})));
  inlineRegion(b, op.getEpilogue(), arguments);

  Operation *kernel = op->getParentOp();
  op.erase();
  cleanUp(kernel);
}

} // namespace fly
