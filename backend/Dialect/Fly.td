// The fly dialect. Rationale.md says why it looks like this.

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

class Fly_Op<string mnemonic, list<Trait> traits = []> : Op<Fly_Dialect, mnemonic, traits>;

//===----------------------------------------------------------------------===//
// The algorithm: a pure function from a logical index to values
//===----------------------------------------------------------------------===//

def Fly_KernelOp : Fly_Op<"kernel", [IsolatedFromAbove, Symbol, NoTerminator, SingleBlock]> {
  let summary = "one launch";
  let description = [{
    The arguments are tensors, then size symbols (`index`, at least 1), then run-time integers
    (`i64`). No tensor is both loaded and stored. Unless `wide` is set, every size, offset and
    element count is below 2^31. Every SSA integer inside is signless.

    Scheduling replaces tensors with pointers and sets `work`, the number of work items as a
    function of the size symbols, `item_size`, the elements that one item covers, and on a GPU the
    `threads` of a block and, for a product, the `turn_size`: the weights that a block decodes in
    one turn of its loop.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, UnitAttr:$wide,
                       OptionalAttr<AffineMapAttr>:$work, OptionalAttr<I64Attr>:$item_size,
                       OptionalAttr<I64Attr>:$threads, OptionalAttr<I64Attr>:$turn_size);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The arguments that are size symbols, in order.
    ::llvm::SmallVector<::mlir::Value> getSizeSymbols();
  }];
}

def Fly_MapOp : Fly_Op<"map", [HasParent<"KernelOp">, NoTerminator, SingleBlock,
                               RecursiveMemoryEffects]> {
  let summary = "runs its body for every index below the extents, in no particular order";
  let description = [{ The last index should be the one that is contiguous in the output. }];
  let arguments = (ins Variadic<Index>:$extents);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "`[` $extents `]` $bodyRegion attr-dict";
  let hasRegionVerifier = 1;
}

def Fly_ReduceOp : Fly_Op<"reduce", [SingleBlock, RecursiveMemoryEffects]> {
  let summary = "combines what its body yields for every index below the extents";
  let description = [{
    `minf` and `maxf` propagate NaN. With `position`, the result is the row-major position of the
    first extreme value, as an `i64`, and a NaN is more extreme than any number.

    A sum with a `batch` is a matrix product. It yields an activation times a weight, in that
    order, and may keep more precision than its ops say. `batch` is the number of activations for
    each weight that its schedule should suit, and `variant` picks a schedule other than the
    default. Neither limits the sizes that the kernel is right for.
  }];
  let arguments = (ins Fly_ReduceKind:$kind, UnitAttr:$position, Variadic<Index>:$extents,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$batch,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$variant);
  let results = (outs AnyTypeOf<[AnySignlessInteger, F32, F64]>:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $kind (`position` $position^)? ` ` `[` $extents `]` $bodyRegion attr-dict `:` type($result)
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{ ::mlir::Value getYielded(); }];
}

def Fly_YieldOp : Fly_Op<"yield", [HasParent<"ReduceOp">, Pure, Terminator]> {
  let summary = "the value that a fly.reduce combines";
  let arguments = (ins AnyTypeOf<[AnySignlessInteger, F32, F64]>:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

class Fly_ValueOfStorage<string value> : TypesMatchWith<
    "the value has the SSA type of the storage", "buffer", value,
    "::fly::toSSAValueType(::llvm::cast<::fly::BufferType>($_self).getStorage())">;

def Fly_LoadOp : Fly_Op<"load", [NoMemoryEffect, Fly_ValueOfStorage<"result">]> {
  let summary = "the element at an offset, which must lie inside the tensor";
  let arguments = (ins Fly_MemRef:$buffer, Index:$offset);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$buffer `[` $offset `]` attr-dict `:` qualified(type($buffer))";
}

def Fly_StoreOp : Fly_Op<"store", [HasParent<"MapOp">, Fly_ValueOfStorage<"value">]> {
  let summary = "sets the element at an offset, which no other index of the map may set";
  let arguments = (ins AnyType:$value, Arg<Fly_MemRef, "", [MemWrite]>:$buffer, Index:$offset);
  let assemblyFormat = "$value `,` $buffer `[` $offset `]` attr-dict `:` qualified(type($buffer))";
}

def Fly_LookupOp : Fly_Op<"lookup", [NoMemoryEffect]> {
  let summary = "the table's entry for a code, or for each of a vector of codes";
  let description = [{
    Codes are unsigned and below the table's length. With `across_wave` the whole wave takes part,
    with the same table of 32-bit entries, whose length divides the wave's.
  }];
  let arguments = (ins FixedVectorOfRank<[1]>:$table, AnyTypeOf<[Index, Fly_Bits]>:$codes,
                       UnitAttr:$across_wave);
  let results = (outs AnyType:$result);
  let assemblyFormat = [{
    $table `[` $codes `]` attr-dict `:` type($table) `,` type($codes) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Fly_CheckIndexOp : Fly_Op<"check_index", [NoMemoryEffect]> {
  let summary = "the value as an index if 0 <= value < size; otherwise a fault, and 0";
  let arguments = (ins I64:$value, Index:$size);
  let results = (outs Index:$result);
  let assemblyFormat = "$value `below` $size attr-dict";
}

def Fly_CheckDivisorOp : Fly_Op<"check_divisor", [NoMemoryEffect, SameOperandsAndResultType]> {
  let summary = "the value unless it is 0; otherwise a fault, and 1";
  let arguments = (ins AnySignlessInteger:$value);
  let results = (outs AnySignlessInteger:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// The schedule: vectors, raw bits and threads
//===----------------------------------------------------------------------===//

def Fly_ReadFieldsOp : Fly_Op<"read_fields", [NoMemoryEffect]> {
  let summary = "one bit field from memory for each lane, zero-extended";
  let description = [{
    Lane i takes `width` bits at `positions[i]` bits past element `offset`, little-endian.
    `alignment` is that element's.
  }];
  let arguments = (ins Fly_Pointer:$pointer, Fly_Offset:$offset, DenseI64ArrayAttr:$positions,
                       I32Attr:$width, I32Attr:$alignment);
  let results = (outs Fly_Bits:$result);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `at` $positions `width` $width `align` $alignment attr-dict
    `:` qualified(type($pointer)) `,` type($offset) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Fly_UnpackOp : Fly_Op<"unpack", [Pure]> {
  let summary = "one bit field from registers for each lane, zero-extended";
  let description = [{
    As fly.read_fields, from the pieces laid end to end. A piece is `i8`, `i16`, `i32` or a vector
    of `i32`.
  }];
  let arguments = (ins Variadic<Fly_Bits>:$pieces, DenseI64ArrayAttr:$positions, I32Attr:$width);
  let results = (outs Fly_Bits:$result);
  let assemblyFormat = [{
    $pieces `at` $positions `width` $width attr-dict `:` type($pieces) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Fly_TableRowOp : Fly_Op<"table_row", [NoMemoryEffect]> {
  let summary = "the row of a constant matrix that an unsigned byte names";
  let arguments = (ins AnyIntElementsAttr:$rows, I8:$row);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = "$row `of` $rows attr-dict `->` type($result)";
}

def Fly_ReadOp : Fly_Op<"read"> {
  let summary = "the raw bits that start `displacement` bytes past element `offset`";
  let description = [{
    No later compiler may move an `early` read past a barrier. What is read `once` need not stay in
    the nearest cache.
  }];
  let arguments = (ins Arg<Fly_Pointer, "", [MemRead]>:$pointer, Fly_Offset:$offset,
                       I64Attr:$displacement, I32Attr:$alignment, UnitAttr:$early,
                       UnitAttr:$once);
  let results = (outs Fly_Bits:$result);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `+` $displacement `align` $alignment attr-dict
    `:` qualified(type($pointer)) `,` type($offset) `->` type($result)
  }];
}

def Fly_PrefetchOp : Fly_Op<"prefetch"> {
  let summary = "asks a CPU for the cache line that fly.read would start in, which need not exist";
  let arguments = (ins Fly_Pointer:$pointer, Fly_Offset:$offset, I64Attr:$displacement);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `+` $displacement attr-dict
    `:` qualified(type($pointer)) `,` type($offset)
  }];
}

def Fly_AwaitOp : Fly_Op<"await"> {
  let summary = "waits until a read has arrived";
  let arguments = (ins Fly_Bits:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Fly_WriteOp : Fly_Op<"write"> {
  let summary = "the converse of fly.read";
  let arguments = (ins Fly_Bits:$value, Arg<Fly_Pointer, "", [MemWrite]>:$pointer,
                       Fly_Offset:$offset, I64Attr:$displacement, I32Attr:$alignment);
  let assemblyFormat = [{
    $value `,` $pointer `[` $offset `]` `+` $displacement `align` $alignment attr-dict
    `:` type($value) `,` qualified(type($pointer)) `,` type($offset)
  }];
}

def Fly_AssertOp : Fly_Op<"assert"> {
  let summary = "reports a fault unless the condition holds; the kernel may go on";
  let arguments = (ins I1:$condition, Fly_Fault:$fault);
  let assemblyFormat = "$condition `,` $fault attr-dict";
}

def Fly_WorkRangeOp : Fly_Op<"work_range", [Pure]> {
  let summary = "the work items that this call of a CPU kernel is to do";
  let results = (outs I64:$begin, I64:$end);
  let assemblyFormat = "attr-dict";
}

def Fly_ThreadIdOp : Fly_Op<"thread_id", [Pure]> {
  let summary = "this GPU thread's position in its block";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Fly_BlockIdOp : Fly_Op<"block_id", [Pure]> {
  let summary = "this GPU block's work item; it may lie past the last one";
  let results = (outs I64:$result);
  let assemblyFormat = "attr-dict";
}

def Fly_SharedOp : Fly_Op<"shared"> {
  let summary = "memory of the block's own, 16-byte aligned and undefined at first";
  let description = [{ On a CPU it is the calling thread's own, and a kernel has at most one. }];
  let arguments = (ins I64Attr:$bytes);
  let results = (outs Fly_Pointer:$result);
  let assemblyFormat = "$bytes attr-dict `:` qualified(type($result))";
}

def Fly_BarrierOp : Fly_Op<"barrier"> {
  let summary = "waits for the whole block, and makes its shared writes visible";
  let assemblyFormat = "attr-dict";
}

def Fly_ShuffleXorOp : Fly_Op<"shuffle_xor"> {
  let summary = "the value of the thread whose id differs by `mask`; the whole wave takes part";
  let arguments = (ins I32:$value, I32Attr:$mask);
  let results = (outs I32:$result);
  let assemblyFormat = "$value `,` $mask attr-dict";
}

def Fly_FmaPairOp : Fly_Op<"fma_pair", [Pure]> {
  let summary = "a * b + c, rounded once, in each half of a word of two 16-bit floats";
  let arguments = (ins I32:$a, I32:$b, I32:$c, TypeAttr:$element);
  let results = (outs I32:$result);
  let assemblyFormat = "$a `,` $b `,` $c `of` $element attr-dict";
}

def Fly_DotPairOp : Fly_Op<"dot_pair", [Pure]> {
  let summary = "`sum` plus the products of the 16-bit floats in each half of two words";
  let arguments = (ins I32:$a, I32:$b, F32:$sum, TypeAttr:$element);
  let results = (outs F32:$result);
  let assemblyFormat = "$a `,` $b `,` $sum `of` $element attr-dict";
}

def Fly_MatrixStepOp : Fly_Op<"matrix_step"> {
  let summary = "the chip's matrix instruction; the whole wave takes part";
  let description = [{
    Adds products of 16-bit floats to `sums`. `weights` holds this lane's part of each of its rows,
    one after the other. `MatrixUnit` in Target/Machine.h says which lane has what.
  }];
  let arguments = (ins Fly_Bits:$weights, Fly_Bits:$activations, FixedVectorOfRank<[1]>:$sums,
                       TypeAttr:$element);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = [{
    $weights `,` $activations `,` $sums `of` $element attr-dict `:` functional-type(operands, results)
  }];
}

def Fly_MatrixStartOp : Fly_Op<"matrix_start", [AllTypesMatch<["sums", "result"]>]> {
  let summary = "starts a fly.matrix_step of a group of waves, for many columns at once";
  let description = [{
    The activations stay in shared memory, as words by position in the step, then by column, then by
    slot. `sums` are those of all tiles of columns, end to end. Only another fly.matrix_start and
    fly.matrix_wait may use the result.
  }];
  let arguments = (ins Fly_Bits:$weights, Fly_Pointer:$pointer,
                       Fly_Offset:$offset, I64Attr:$displacement, FixedVectorOfRank<[1]>:$sums,
                       TypeAttr:$element);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = [{
    $weights `,` $pointer `[` $offset `]` `+` $displacement `,` $sums `of` $element attr-dict
    `:` functional-type(operands, results)
  }];
}

def Fly_MatrixWaitOp : Fly_Op<"matrix_wait", [SameOperandsAndResultType]> {
  let summary = "the sums, once all started steps have ended";
  let arguments = (ins FixedVectorOfRank<[1]>:$sums);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = "$sums attr-dict `:` type($sums)";
}

def Fly_MatrixFenceOp : Fly_Op<"matrix_fence"> {
  let summary = "lets a fly.matrix_start after the next barrier see this thread's shared writes";
  let assemblyFormat = "attr-dict";
}

def Fly_UniformOp : Fly_Op<"uniform"> {
  let summary = "a value that the whole wave has, so that it may live in a scalar register";
  let arguments = (ins I32:$value);
  let results = (outs I32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Fly_MaskAndFlipOp : Fly_Op<"mask_and_flip", [Pure]> {
  let summary = "(word & mask) ^ flip, which some chips do in one instruction";
  let arguments = (ins I32:$word, I32:$mask, I32:$flip);
  let results = (outs I32:$result);
  let assemblyFormat = "$word `,` $mask `,` $flip attr-dict";
}
