// The tile level: threads, raw bits, shared memory and matrix instructions. It knows no formats.

include "Dialect/Base.td"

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
