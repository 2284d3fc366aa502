#include "Dialect/Fly.h"

#include "mlir/IR/DialectImplementation.h"

#include "Dialect/FlyDialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "Dialect/FlyTypes.cpp.inc"

namespace fly {
namespace {

constexpr unsigned kMaxSymbols = 64;

LogicalResult verifyStorage(function_ref<InFlightDiagnostic()> emitError, Type storage) {
  if (DType::ofStorage(storage))
    return success();
  return emitError() << storage << " is no storage type: unsigned storage is uiN, signed is iN";
}

ParseResult parseSizes(AsmParser &parser, SmallVectorImpl<AffineExpr> &sizes) {
  MLIRContext *context = parser.getContext();
  SmallVector<std::pair<StringRef, AffineExpr>> symbols;
  for (unsigned i = 0; i < kMaxSymbols; ++i)
    symbols.emplace_back(StringAttr::get(context, "s" + Twine(i)), getAffineSymbolExpr(i, context));
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Paren, [&] {
    return parser.parseAffineExpr(symbols, sizes.emplace_back());
  });
}

} // namespace

void FlyDialect::initialize() {
  addTypes< // NOLINT(clang-analyzer-core.StackAddressEscape)
#define GET_TYPEDEF_LIST
#include "Dialect/FlyTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "Dialect/FlyOps.cpp.inc"
      >();
}

Type toSSAValueType(Type storage) {
  if (auto integer = dyn_cast<IntegerType>(storage))
    return IntegerType::get(storage.getContext(), integer.getWidth());
  return totalBits(storage) == 8 ? IntegerType::get(storage.getContext(), 8) : storage;
}

unsigned elementBytes(Value bufferOrPointer) {
  auto buffer = dyn_cast<BufferType>(bufferOrPointer.getType());
  Type storage =
      buffer ? buffer.getStorage() : cast<PointerType>(bufferOrPointer.getType()).getStorage();
  return llvm::divideCeil(totalBits(storage), 8);
}

unsigned laneCount(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.getNumElements() : 1;
}

unsigned elementBits(Type type) {
  Type element = getElementTypeOrSelf(type);
  return element.isIndex() ? 64 : element.getIntOrFloatBitWidth();
}

LogicalResult BufferType::verify(function_ref<InFlightDiagnostic()> emitError, Type storage,
                                 ArrayRef<AffineExpr> sizes, ArrayRef<AffineExpr> strides,
                                 unsigned alignment) {
  if (sizes.size() != strides.size())
    return emitError() << sizes.size() << " sizes but " << strides.size() << " strides";
  if (!llvm::isPowerOf2_32(alignment))
    return emitError() << "alignment " << alignment << " is no power of two";
  return verifyStorage(emitError, storage);
}

Type BufferType::parse(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  Type storage;
  SmallVector<AffineExpr> sizes, strides;
  unsigned alignment = 0;
  if (parser.parseLess() || parser.parseType(storage) || parser.parseComma() ||
      parseSizes(parser, sizes) || parser.parseColon() || parseSizes(parser, strides) ||
      parser.parseComma() || parser.parseKeyword("align") || parser.parseInteger(alignment) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<BufferType>(location, parser.getContext(), storage, ArrayRef(sizes),
                                       ArrayRef(strides), alignment);
}

void BufferType::print(AsmPrinter &printer) const {
  printer << '<' << getStorage() << ", (";
  llvm::interleaveComma(getSizes(), printer);
  printer << "):(";
  llvm::interleaveComma(getStrides(), printer);
  printer << "), align " << getAlignment() << '>';
}

LogicalResult PointerType::verify(function_ref<InFlightDiagnostic()> emitError, Type storage,
                                  bool /*shared*/) {
  return verifyStorage(emitError, storage);
}

Type PointerType::parse(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  Type storage;
  if (parser.parseLess() || parser.parseType(storage))
    return {};
  bool shared = succeeded(parser.parseOptionalComma());
  if ((shared && parser.parseKeyword("shared")) || parser.parseGreater())
    return {};
  return parser.getChecked<PointerType>(location, parser.getContext(), storage, shared);
}

void PointerType::print(AsmPrinter &printer) const {
  printer << '<' << getStorage() << (getShared() ? ", shared>" : ">");
}

} // namespace fly
