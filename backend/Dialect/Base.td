// The dialect and its types, which the kernel and tile levels share.

#ifndef FLY_BASE
#define FLY_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Fly_Dialect : Dialect {
  let name = "fly";
  let cppNamespace = "::fly";
  let summary = "Kernels over typed storage with signless values";
  let useDefaultTypePrinterParser = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

//===----------------------------------------------------------------------===//
// Types
//===----------------------------------------------------------------------===//

def Fly_MemRef : TypeDef<Fly_Dialect, "Buffer"> {
  let mnemonic = "memref";
  let summary = "a strided tensor in device memory";
  let description = [{
    `!fly.memref<ui8, (s0, 16):(16, 1), align 16>` has a storage type, sizes, strides in elements
    and the alignment of its first byte. `sN` is the kernel's Nth argument of type `index`.
  }];
  let parameters = (ins "::mlir::Type":$storage, ArrayRefParameter<"::mlir::AffineExpr">:$sizes,
                        ArrayRefParameter<"::mlir::AffineExpr">:$strides, "unsigned":$alignment);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Fly_Pointer : TypeDef<Fly_Dialect, "Pointer"> {
  let mnemonic = "ptr";
  let summary = "the address of storage in device memory, or in a block's shared memory";
  let parameters = (ins "::mlir::Type":$storage, "bool":$shared);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Fly_Offset : AnyTypeOf<[I32, I64]>;
def Fly_Bits : TypeOrValueSemanticsContainer<AnySignlessInteger, "signless integer or vector">;

def Fly_ReduceKind : I32EnumAttr<"ReduceKind", "how fly.reduce combines values", [
    I32EnumAttrCase<"Sum", 0, "sum">,
    I32EnumAttrCase<"MinSigned", 1, "minsi">,
    I32EnumAttrCase<"MinUnsigned", 2, "minui">,
    I32EnumAttrCase<"MinFloat", 3, "minf">,
    I32EnumAttrCase<"MaxSigned", 4, "maxsi">,
    I32EnumAttrCase<"MaxUnsigned", 5, "maxui">,
    I32EnumAttrCase<"MaxFloat", 6, "maxf">]> {
  let cppNamespace = "::fly";
}

def Fly_Fault : I32EnumAttr<"Fault", "why a kernel stopped", [
    I32EnumAttrCase<"IndexOutOfRange", 1, "index_out_of_range">,
    I32EnumAttrCase<"DivisionByZero", 2, "division_by_zero">]> {
  let cppNamespace = "::fly";
}

def Fly_Phase : I32EnumAttr<"Phase", "which of a product's launches a kernel is", [
    I32EnumAttrCase<"Stage", 0, "stage">,
    I32EnumAttrCase<"Multiply", 1, "multiply">,
    I32EnumAttrCase<"Finish", 2, "finish">,
    I32EnumAttrCase<"Group", 3, "group">]> {
  let cppNamespace = "::fly";
}

class Fly_Op<string mnemonic, list<Trait> traits = []> : Op<Fly_Dialect, mnemonic, traits>;

#endif // FLY_BASE
