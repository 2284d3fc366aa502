#include "Dialect/Fly.h"

namespace fly {
namespace {

LogicalResult verifySignless(Operation *op, TypeRange types) {
  for (Type type : types) {
    auto integer = dyn_cast<IntegerType>(getElementTypeOrSelf(type));
    if (integer && !integer.isSignless())
      return op->emitOpError() << "defines a value of type " << type
                               << ": SSA integers are signless, only storage has a sign";
  }
  return success();
}

LogicalResult verifyValues(Operation *op) {
  if (isa<UnrealizedConversionCastOp>(op))
    return op->emitOpError("is not allowed in a kernel: the sign belongs in the opcode");
  for (Region &region : op->getRegions())
    for (Block &block : region)
      if (failed(verifySignless(op, block.getArgumentTypes())))
        return failure();
  return verifySignless(op, op->getResultTypes());
}

LogicalResult verifyScheduled(Operation *op) {
  // A lookup is at home on both levels.
  if (isa_and_present<FlyDialect>(op->getDialect()) && !op->hasTrait<TileLevel>() &&
      !isa<LookupOp>(op))
    return op->emitOpError("is of the kernel level, so it cannot be in a scheduled kernel");
  return success();
}

LogicalResult verifyBufferArgument(KernelOp kernel, BlockArgument argument, BufferType type) {
  auto usedBy = [&]<typename Op>() { return llvm::any_of(argument.getUsers(), llvm::IsaPred<Op>); };
  if (usedBy.operator()<LoadOp>() && usedBy.operator()<StoreOp>())
    return kernel.emitOpError() << "both loads and stores argument " << argument.getArgNumber();
  size_t needed = 0;
  for (AffineExpr size : llvm::concat<const AffineExpr>(type.getSizes(), type.getStrides()))
    size.walk([&](AffineExpr part) {
      if (auto symbol = dyn_cast<AffineSymbolExpr>(part))
        needed = std::max<size_t>(needed, symbol.getPosition() + 1);
    });
  if (needed > kernel.getSizeSymbols().size())
    return kernel.emitOpError() << "has no index argument for s" << needed - 1;
  return success();
}

LogicalResult verifyIndices(Operation *op, Block &body) {
  if (!llvm::equal(body.getArgumentTypes(), op->getOperandTypes()))
    return op->emitOpError("needs one index argument for each extent");
  return success();
}

LogicalResult verifyRegion(OpState op, StringRef name, Region &region, TypeRange accumulators) {
  SmallVector<Type> expected(extentsOf(region).size(), IndexType::get(op.getContext()));
  llvm::append_range(expected, accumulators);
  if (!llvm::equal(region.getArgumentTypes(), expected))
    return op.emitOpError() << "needs the arguments (" << expected << ") in its " << name;
  if (region.front().empty() || !isa<YieldOp>(region.front().back()))
    return op.emitOpError() << "must end its " << name << " in fly.yield";
  return success();
}

LogicalResult verifyPrologue(OpState op, StringRef name, Region &region, Type storage,
                             TypeRange accumulators = {}, bool yieldsMore = false) {
  if (failed(verifyRegion(op, name, region, accumulators)))
    return failure();
  if (!region.getOps<StoreOp>().empty())
    return op.emitOpError() << "stores in its " << name << ", which may run any number of times";
  TypeRange yielded = region.front().back().getOperands().getTypes();
  Type expected = toSSAValueType(storage);
  if (yielded.empty() || !(yieldsMore || llvm::all_equal(yielded)) || yielded.front() != expected)
    return op.emitOpError() << "must yield " << expected << " from its " << name;
  return success();
}

LogicalResult verifyEpilogue(OpState op, Region &region, TypeRange accumulators) {
  if (failed(verifyRegion(op, "epilogue", region, accumulators)))
    return failure();
  if (region.front().back().getNumOperands() != 0)
    return op.emitOpError("stores its outputs, and yields nothing from its epilogue");
  return success();
}

/// Null if there is no product of the two.
Type accumulatorOf(Type left, Type right) {
  auto isByte = [](Type type) { return type.isSignlessInteger(8) || type.isUnsignedInteger(8); };
  if (isByte(left) && isByte(right))
    return IntegerType::get(left.getContext(), 32);
  if (left == right && isa<Float16Type, BFloat16Type, Float32Type>(left))
    return Float32Type::get(left.getContext());
  return {};
}

} // namespace

ParseResult KernelOp::parse(OpAsmParser &parser, OperationState &state) {
  StringAttr name;
  SmallVector<OpAsmParser::Argument> arguments;
  if (parser.parseSymbolName(name, getSymNameAttrName(state.name), state.attributes) ||
      parser.parseArgumentList(arguments, AsmParser::Delimiter::Paren, /*allowType=*/true) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes))
    return failure();
  return parser.parseRegion(*state.addRegion(), arguments);
}

void KernelOp::print(OpAsmPrinter &printer) {
  printer << ' ';
  printer.printSymbolName(getSymName());
  printer << '(';
  llvm::interleaveComma(getBody()->getArguments(), printer,
                        [&](BlockArgument argument) { printer.printRegionArgument(argument); });
  printer << ')';
  printer.printOptionalAttrDictWithKeyword((*this)->getAttrs(), {getSymNameAttrName()});
  printer << ' ';
  printer.printRegion(getBodyRegion(), /*printEntryBlockArgs=*/false);
}

SmallVector<Value> KernelOp::getSizeSymbols() {
  SmallVector<Value> symbols;
  for (Value argument : getBody()->getArguments())
    if (argument.getType().isIndex())
      symbols.push_back(argument);
  return symbols;
}

LogicalResult KernelOp::verifyRegions() {
  if (walk([](Operation *op) { return WalkResult(verifyValues(op)); }).wasInterrupted())
    return failure();
  auto checkLevel = [](Operation *op) { return WalkResult(verifyScheduled(op)); };
  if (isScheduled() && getBody()->walk<WalkOrder::PreOrder>(checkLevel).wasInterrupted())
    return failure();
  int lastGroup = 0;
  for (BlockArgument argument : getBody()->getArguments()) {
    Type type = argument.getType();
    int group = isa<BufferType, PointerType>(type) ? 0
                : type.isIndex()                   ? 1
                : type.isInteger(64)               ? 2
                                                   : -1;
    if (group < lastGroup)
      return emitOpError("takes tensors, then index arguments, then i64 arguments");
    lastGroup = group;
    auto buffer = dyn_cast<BufferType>(type);
    if (buffer && failed(verifyBufferArgument(*this, argument, buffer)))
      return failure();
  }
  return success();
}

LogicalResult MapOp::verifyRegions() { return verifyIndices(*this, *getBody()); }

Value ReduceOp::getYielded() { return getBody()->back().getOperand(0); }

LogicalResult ReduceOp::verifyRegions() {
  if (getBody()->empty() || !isa<YieldOp>(getBody()->back()) ||
      getBody()->back().getNumOperands() != 1)
    return emitOpError("must end in a fly.yield of one value");
  Type yielded = getYielded().getType();
  bool wantsFloat = getKind() == ReduceKind::MinFloat || getKind() == ReduceKind::MaxFloat;
  if (getKind() == ReduceKind::Sum ? getPosition() : wantsFloat != isa<FloatType>(yielded))
    return emitOpError() << "cannot take the " << stringifyReduceKind(getKind())
                         << (getPosition() ? " position" : "") << " of " << yielded;
  Type expected = getPosition() ? IntegerType::get(getContext(), 64) : yielded;
  if (getType() != expected)
    return emitOpError() << "must have a result of type " << expected;
  return verifyIndices(*this, *getBody());
}

LogicalResult LookupOp::verify() {
  if (getElementTypeOrSelf(getType()) != getTable().getType().getElementType() ||
      laneCount(getType()) != laneCount(getCodes().getType()))
    return emitOpError("must give one table entry for each code");
  return success();
}

Value ContractOp::getActivation() { return getLhs().front().back().getOperand(0); }

OperandRange ContractOp::getWeights() { return getRhs().front().back().getOperands(); }

Block::BlockArgListType ContractOp::getAccumulators() {
  return getEpilogue().getArguments().slice(kIndices, getWeights().size());
}

OperandRange ContractOp::getColumnValues() {
  return getLhs().front().back().getOperands().drop_front();
}

Block::BlockArgListType ContractOp::getColumnArguments() {
  return getEpilogue().getArguments().take_back(getColumnValues().size());
}

LogicalResult ContractOp::verifyRegions() {
  Type accumulator = accumulatorOf(getLhsType(), getRhsType());
  if (!accumulator)
    return emitOpError() << "cannot multiply " << getLhsType() << " by " << getRhsType();
  bool hasSplits = getSplits().value_or(1) > 1, hasSums = hasSplits || getStreams();
  bool isStaged = getTile().has_value();
  if (getPhase().has_value() != getPanel().has_value() ||
      getPhase().has_value() != (isStaged || getGrouped()) ||
      getWorkspace().size() != size_t(isStaged) + hasSums + getGrouped() ||
      (hasSums && (!isStaged || getGrouped())) || (hasSplits && getStreams()) ||
      (getPhase() == Phase::Stage && !isStaged) || (getPhase() == Phase::Finish && !hasSplits) ||
      (getPhase() == Phase::Group && !getGrouped()))
    return emitOpError("needs a panel and a workspace for a phase, with a tensor for each of its "
                       "staging, sums and groups");
  if (failed(
          verifyPrologue(*this, "lhs", getLhs(), getLhsType(), {}, /*yieldsMore=*/getNarrow())) ||
      failed(verifyPrologue(*this, "rhs", getRhs(), getRhsType())))
    return failure();
  if (!getNarrow() && !getColumnValues().empty())
    return emitOpError("must yield one activation from its lhs");
  SmallVector<Type> arguments(getWeights().size(), accumulator);
  llvm::append_range(arguments, getColumnValues().getTypes());
  return verifyEpilogue(*this, getEpilogue(), arguments);
}

LogicalResult AttendOp::verifyRegions() {
  Type operands = getOperandType(), real = Float32Type::get(getContext());
  if (!isa<Float16Type, BFloat16Type, Float32Type>(operands))
    return emitOpError() << "cannot attend in " << operands;
  if (failed(verifyPrologue(*this, "query", getQuery(), operands)) ||
      failed(verifyPrologue(*this, "key", getKey(), operands)) ||
      failed(verifyPrologue(*this, "score", getScore(), real, real)) ||
      failed(verifyPrologue(*this, "value", getValue(), operands)))
    return failure();
  for (Region &region : (*this)->getRegions().drop_back())
    if (region.front().back().getNumOperands() != 1)
      return emitOpError("must yield one value from each region but its epilogue");
  return verifyEpilogue(*this, getEpilogue(), {real, real, real});
}

SmallVector<Value> extentsOf(Region &region) {
  if (auto op = dyn_cast<AttendOp>(region.getParentOp())) {
    SmallVector<Value> byRegion[] = {{op.getGroups(), op.getM(), op.getK()},
                                     {op.getGroups(), op.getN(), op.getK()},
                                     {op.getGroups(), op.getM(), op.getN()},
                                     {op.getGroups(), op.getN(), op.getD()},
                                     {op.getGroups(), op.getM(), op.getD(), op.getParts()}};
    return byRegion[region.getRegionNumber()];
  }
  auto contract = dyn_cast<ContractOp>(region.getParentOp());
  if (!contract)
    return region.getParentOp()->getOperands();
  return {contract.getBatches(), &region == &contract.getRhs() ? contract.getN() : contract.getM(),
          &region == &contract.getEpilogue() ? contract.getN() : contract.getK()};
}

} // namespace fly
