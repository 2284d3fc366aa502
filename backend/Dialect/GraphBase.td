// The graph dialect, its type and its attributes.

#ifndef GRAPH_BASE
#define GRAPH_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Graph_Dialect : Dialect {
  let name = "graph";
  let cppNamespace = "::fly::graph";
  let summary = "Tensor ops with PyTorch's dtypes and symbolic sizes";
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
}

def Graph_Tensor : TypeDef<Graph_Dialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "a tensor with a logical dtype";
  let description = [{
    `!graph.tensor<uint8[s0, 16]>` has PyTorch's name of a dtype, and sizes that are formulas of the
    size symbols `s0`, `s1` and so on. It says nothing of memory.
  }];
  let parameters = (ins "const ::fly::DType *":$element,
                        ArrayRefParameter<"::mlir::AffineExpr">:$sizes);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    const DType &getDType() const { return *getElement(); }
    int64_t getRank() const { return std::ssize(getSizes()); }
    TensorType with(const DType &dtype) const { return get(getContext(), &dtype, getSizes()); }
    TensorType with(::llvm::ArrayRef<::mlir::AffineExpr> sizes) const {
      return get(getContext(), getElement(), sizes);
    }
  }];
}

def Graph_Number : AnyTypeOf<[I1, I64, UI64, F64], "Python number">;
def Graph_Operand : AnyTypeOf<[Graph_Tensor, Graph_Number], "tensor or Python number">;

def Graph_Size : AttrDef<Graph_Dialect, "Size"> {
  let mnemonic = "size";
  let summary = "a formula of the size symbols, as in `<s0 - 1>`";
  let parameters = (ins "::mlir::AffineExpr":$value);
  let hasCustomAssemblyFormat = 1;
}

def Graph_Layout : AttrDef<Graph_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "where and how eager keeps a tensor";
  let description = [{
    `order` lists the dimensions from the outermost in memory to the innermost, unless they are
    row-major. `gaps` says that the elements do not fill their memory exactly, and `repeats` lists
    the dimensions whose stride is zero.
  }];
  let parameters = (ins "::mlir::StringAttr":$device,
                        OptionalParameter<"::mlir::DenseI64ArrayAttr">:$order,
                        DefaultValuedParameter<"bool", "false">:$gaps,
                        OptionalParameter<"::mlir::DenseI64ArrayAttr">:$repeats);
  let assemblyFormat = "`<` struct(params) `>`";
  let extraClassDeclaration = [{
    bool isRowMajor() const { return !getOrder() && !getGaps(); }
    /// Row-major on the same device.
    LayoutAttr rowMajor() const { return get(getContext(), getDevice(), {}, false, {}); }
    ::llvm::SmallVector<int64_t> orderOf(int64_t rank) const;
  }];
}

class Graph_Enum<string name, string summary, list<string> cases> : I32EnumAttr<name, summary,
    !foreach(position, !range(cases),
             I32EnumAttrCase<cases[position] # "_", position, cases[position]>)> {
  let cppNamespace = "::fly::graph";
}

def Graph_Function : Graph_Enum<"Function", "an elementwise function", [
    "neg", "abs", "sign", "reciprocal", "floor", "ceil", "trunc", "round", "isnan", "isinf",
    "signbit", "exp2_whole", "exponent", "not",
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sigmoid", "silu", "tanh", "erf", "gelu",
    "gelu_tanh", "sin", "cos", "sqrt", "rsqrt", "pow",
    "add", "sub", "mul", "div", "div_floor", "div_trunc", "remainder", "fmod", "minimum", "maximum",
    "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge", "copysign", "ldexp", "and", "or",
    "xor", "shift_left", "shift_right",
    "where"]>;

def Graph_Reduction : Graph_Enum<"Reduction", "a reduction", [
    "sum", "amin", "amax", "argmin", "argmax"]>;

class Graph_Op<string mnemonic, list<Trait> traits = []> : Op<Graph_Dialect, mnemonic, traits>;

#endif // GRAPH_BASE
