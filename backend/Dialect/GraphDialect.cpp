// The graph dialect's generated code, and the syntax of its type and attributes.
#include "Dialect/Graph.h"

#include "mlir/IR/DialectImplementation.h"

#include "Dialect/GraphDialect.cpp.inc"
#include "Dialect/GraphEnums.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "Dialect/GraphTypes.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "Dialect/GraphAttributes.cpp.inc"
#define GET_OP_CLASSES
#include "Dialect/GraphOps.cpp.inc"

namespace fly::graph {
namespace {

/// Short names keep a kernel's text short, which every call of its op carries.
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Type type, raw_ostream &stream) const override {
    if (!isa<TensorType>(type))
      return AliasResult::NoAlias;
    stream << 't';
    return AliasResult::FinalAlias;
  }

  AliasResult getAlias(Attribute attribute, raw_ostream &stream) const override {
    if (!isa<LayoutAttr>(attribute))
      return AliasResult::NoAlias;
    stream << "layout";
    return AliasResult::FinalAlias;
  }
};

/// A graph may have any number of symbols, so the parser is told of those that the text names.
ParseResult parseSize(AsmParser &parser, AffineExpr &size) {
  const char *start = parser.getCurrentLocation().getPointer();
  StringRef text(start, std::strcspn(start, ",]>"));
  SmallVector<std::pair<StringRef, AffineExpr>> symbols;
  while (!(text = text.substr(text.find('s'))).empty()) {
    StringRef name = text.take_front(text.find_first_not_of("0123456789", 1));
    if (uint16_t position = 0; !name.drop_front().getAsInteger(10, position))
      symbols.emplace_back(name, getAffineSymbolExpr(position, parser.getContext()));
    text = text.drop_front(name.size());
  }
  return parser.parseAffineExpr(symbols, size);
}

} // namespace

void GraphDialect::initialize() {
  addTypes<TensorType>();                // NOLINT(clang-analyzer-core.StackAddressEscape)
  addAttributes<SizeAttr, LayoutAttr>(); // NOLINT(clang-analyzer-core.StackAddressEscape)
  addOperations<
#define GET_OP_LIST
#include "Dialect/GraphOps.cpp.inc"
      >();
  addInterfaces<Aliases>();
}

Type TensorType::parse(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  StringRef name;
  Shape sizes;
  if (parser.parseLess() || parser.parseKeyword(&name) ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                     [&] { return parseSize(parser, sizes.emplace_back()); }) ||
      parser.parseGreater())
    return {};
  for (const DType &dtype : DType::all())
    if (name == StringRef(dtype.name))
      return parser.getChecked<TensorType>(location, parser.getContext(), &dtype, ArrayRef(sizes));
  parser.emitError(location) << "'" << name << "' is no dtype";
  return {};
}

void TensorType::print(AsmPrinter &printer) const {
  printer << '<' << StringRef(getDType().name) << '[';
  llvm::interleaveComma(getSizes(), printer);
  printer << "]>";
}

LogicalResult TensorType::verify(function_ref<InFlightDiagnostic()> emitError,
                                 const DType * /*element*/, ArrayRef<AffineExpr> sizes) {
  if (llvm::any_of(sizes, [](AffineExpr size) { return constantOf(size).value_or(0) < 0; }))
    return emitError() << "a size is negative";
  return success();
}

Attribute SizeAttr::parse(AsmParser &parser, Type /*type*/) {
  AffineExpr value;
  if (parser.parseLess() || parseSize(parser, value) || parser.parseGreater())
    return {};
  return get(parser.getContext(), value);
}

void SizeAttr::print(AsmPrinter &printer) const { printer << '<' << getValue() << '>'; }

SmallVector<int64_t> LayoutAttr::orderOf(int64_t rank) const {
  return getOrder() ? SmallVector<int64_t>(getOrder().asArrayRef())
                    : llvm::to_vector(llvm::seq(rank));
}

const DType &dtypeOf(Value value) {
  Type type = value.getType();
  if (auto tensor = dyn_cast<TensorType>(type))
    return tensor.getDType();
  if (type.isF64() || type.isInteger(1))
    return DType::named(type.isF64() ? "float64" : "bool");
  return DType::named(type.isUnsignedInteger() ? "uint64" : "int64");
}

std::optional<int64_t> constantOf(AffineExpr size) {
  auto constant = dyn_cast<AffineConstantExpr>(size);
  return constant ? std::optional(constant.getValue()) : std::nullopt;
}

AffineExpr productOf(ArrayRef<AffineExpr> sizes, MLIRContext *context) {
  return std::accumulate(sizes.begin(), sizes.end(), getAffineConstantExpr(1, context),
                         std::multiplies());
}

} // namespace fly::graph
