#include "Dialect/Fly.h"

#include "Dialect/FlyEnums.cpp.inc"
#define GET_OP_CLASSES
#include "Dialect/FlyOps.cpp.inc"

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

LogicalResult verifyFields(Operation *op, ArrayRef<int64_t> positions, unsigned width) {
  Type type = op->getResult(0).getType();
  if (positions.size() != laneCount(type))
    return op->emitOpError("needs one position for each lane");
  if (width == 0 || width > elementBits(type))
    return op->emitOpError() << "cannot hold " << width << " bits in " << type;
  return success();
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

Value ReduceOp::getYielded() { return cast<YieldOp>(getBody()->back()).getValue(); }

LogicalResult ReduceOp::verifyRegions() {
  if (getBody()->empty() || !isa<YieldOp>(getBody()->back()))
    return emitOpError("must end in fly.yield");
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

LogicalResult ReadFieldsOp::verify() { return verifyFields(*this, getPositions(), getWidth()); }

LogicalResult UnpackOp::verify() {
  int64_t available = 0;
  for (Type piece : getPieces().getTypes())
    available += totalBits(piece);
  for (int64_t position : getPositions())
    if (position < 0 || position + getWidth() > available)
      return emitOpError() << "has a field at " << position << ", outside its pieces";
  return verifyFields(*this, getPositions(), getWidth());
}

} // namespace fly
