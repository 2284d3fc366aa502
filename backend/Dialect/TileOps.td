// The tile level: threads, raw bits, shared memory and matrix instructions. It knows no formats.

include "Dialect/Base.td"

class Fly_Trait<string name> : NativeOpTrait<name> { let cppNamespace = "::fly"; }

/// Valid only in a scheduled kernel, and for a Fly_GpuOp only in one that has `threads`.
class Fly_TileOp<string mnemonic, list<Trait> traits = []>
    : Fly_Op<mnemonic, !listconcat([Fly_Trait<"TileLevel">], traits)>;
class Fly_GpuOp<string mnemonic, list<Trait> traits = []>
    : Fly_TileOp<mnemonic, !listconcat([Fly_Trait<"OnGpu">], traits)>;

def Fly_ReadFieldsOp : Fly_TileOp<"read_fields", [NoMemoryEffect]> {
  let summary = "one bit field from memory for each lane, zero-extended";
  let description = [{
    Lane i takes `width` bits at `positions[i]` bits past element `offset`, little-endian. A
    position may be negative. `alignment` is that element's, in bytes. Nothing may write these bits
    during the launch, so the op may move freely.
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

def Fly_UnpackOp : Fly_TileOp<"unpack", [Pure]> {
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

def Fly_TableRowOp : Fly_TileOp<"table_row", [NoMemoryEffect]> {
  let summary = "the row of a constant matrix that an unsigned byte names";
  let description = [{
    `row` must be below the number of rows.
  }];
  let arguments = (ins AnyIntElementsAttr:$rows, I8:$row);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = "$row `of` $rows attr-dict `->` type($result)";
  let hasVerifier = 1;
}

def Fly_ReadOp : Fly_TileOp<"read"> {
  let summary = "the raw bits that start `displacement` bytes past element `offset`";
  let description = [{
    The bytes must lie inside the tensor or the shared memory, and start at a multiple of
    `alignment`. A kernel never writes the device memory that it reads, unless the read is `early`
    and follows a fly.await_published.

    No later compiler may move an `early` read past a barrier. What is read `once` need not stay in
    the nearest cache. Both are for device memory.
  }];
  let arguments = (ins Arg<Fly_Pointer, "", [MemRead]>:$pointer, Fly_Offset:$offset,
                       I64Attr:$displacement, I32Attr:$alignment, UnitAttr:$early,
                       UnitAttr:$once);
  let results = (outs Fly_Bits:$result);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `+` $displacement `align` $alignment attr-dict
    `:` qualified(type($pointer)) `,` type($offset) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Fly_PrefetchOp : Fly_TileOp<"prefetch"> {
  let summary = "asks a CPU for the cache line that fly.read would start in, which need not exist";
  let description = [{
    It never faults, and changes no value. A line that is read only `once` should not push others
    out of the outer caches.
  }];
  let arguments = (ins Fly_Pointer:$pointer, Fly_Offset:$offset, I64Attr:$displacement,
                       UnitAttr:$once);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `+` $displacement attr-dict
    `:` qualified(type($pointer)) `,` type($offset)
  }];
  let hasVerifier = 1;
}

def Fly_AwaitEarlierOp : Fly_GpuOp<"await_earlier"> {
  let summary = "waits until the earlier kernels of the stream have ended, and sees their writes";
  let description = [{
    A kernel that has one may be started early. So a thread must pass one before it touches device
    memory that an earlier kernel may still be using.
  }];
  let assemblyFormat = "attr-dict";
}

def Fly_AdmitNextOp : Fly_GpuOp<"admit_next"> {
  let summary = "lets the stream's next kernel start, once every block has passed one or ended";
  let description = [{
    It promises nothing about memory: the next kernel's fly.await_earlier does.
  }];
  let assemblyFormat = "attr-dict";
}

def Fly_AwaitOp : Fly_GpuOp<"await"> {
  let summary = "waits until a read, or a matrix step, has given its value";
  let description = [{
    It changes no value. Where a chip counts its reads in order, waiting here keeps a loop from
    waiting for a later read in its place.
  }];
  let arguments = (ins Fly_Bits:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Fly_WriteOp : Fly_TileOp<"write"> {
  let summary = "the converse of fly.read";
  let description = [{
    Other threads see a write to shared memory only after a fly.barrier. No two threads may write
    different bits to one byte without a barrier between them.
  }];
  let arguments = (ins Fly_Bits:$value, Arg<Fly_Pointer, "", [MemWrite]>:$pointer,
                       Fly_Offset:$offset, I64Attr:$displacement, I32Attr:$alignment);
  let assemblyFormat = [{
    $value `,` $pointer `[` $offset `]` `+` $displacement `align` $alignment attr-dict
    `:` type($value) `,` qualified(type($pointer)) `,` type($offset)
  }];
  let hasVerifier = 1;
}

def Fly_CountOp : Fly_TileOp<"count"> {
  let summary = "adds 1 to a word of shared memory, and gives what it held";
  let description = [{
    Threads may count at one word with no barrier between them. Each gets a number of its own, in no
    particular order. `offset` is a multiple of four.
  }];
  let arguments = (ins Arg<Fly_Pointer, "", [MemRead, MemWrite]>:$pointer, Fly_Offset:$offset);
  let results = (outs I32:$result);
  let assemblyFormat = [{
    $pointer `[` $offset `]` attr-dict `:` qualified(type($pointer)) `,` type($offset)
  }];
  let hasVerifier = 1;
}

def Fly_AssertOp : Fly_TileOp<"assert"> {
  let summary = "reports a fault unless the condition holds; the kernel may go on";
  let description = [{
    As in eager, a CPU's launch raises the fault when it ends. A GPU stops at an index that is out
    of range, and ignores a division by zero. The ops that follow must be safe either way.
  }];
  let arguments = (ins I1:$condition, Fly_Fault:$fault);
  let assemblyFormat = "$condition `,` $fault attr-dict";
}

def Fly_WorkRangeOp : Fly_TileOp<"work_range", [Pure]> {
  let summary = "the work items that this call of a CPU kernel is to do";
  let description = [{
    They are `begin` to `end`, less the last. The calls of a launch run on any threads, and between
    them cover each of the kernel's `work` items once.
  }];
  let results = (outs I64:$begin, I64:$end);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Fly_ThreadIdOp : Fly_GpuOp<"thread_id", [Pure]> {
  let summary = "this GPU thread's position in its block";
  let description = [{
    It is below the kernel's `threads`. A wave is a run of neighbouring ids.
  }];
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Fly_BlockIdOp : Fly_GpuOp<"block_id", [Pure]> {
  let summary = "this GPU block's work item; it may lie past the last one";
  let description = [{
    Each of the kernel's `work` items has one block, and blocks run in no particular order.
  }];
  let results = (outs I64:$result);
  let assemblyFormat = "attr-dict";
}

def Fly_SharedOp : Fly_TileOp<"shared"> {
  let summary = "memory of the block's own, 16-byte aligned and undefined at first";
  let description = [{
    It lasts as long as the block. On a CPU it is the calling thread's own, and a kernel has at most
    one.
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$bytes);
  let results = (outs Fly_Pointer:$result);
  let assemblyFormat = "$bytes attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
}

def Fly_BarrierOp : Fly_GpuOp<"barrier"> {
  let summary = "waits for the whole block, and makes its shared writes visible";
  let description = [{
    Every thread of the block must reach the same one; or its first `threads`, which are whole waves.
    It does not wait for reads of device memory.
  }];
  let arguments = (ins OptionalAttr<I32Attr>:$threads);
  let builders = [OpBuilder<(ins), [{ build($_builder, $_state, ::mlir::IntegerAttr()); }]>];
  let assemblyFormat = "attr-dict";
}

def Fly_RoleOp : Fly_GpuOp<"role"> {
  let summary = "moves registers to the block's first `consumers` threads";
  let description = [{
    They come from one more group of waves, which `produces`, and may do little more than start
    copies. Every wave runs one of these, once. `residents` blocks share a multiprocessor's
    registers, and all roles of a kernel agree on that.
  }];
  let arguments = (ins BoolAttr:$produces, I32Attr:$consumers,
                       ConfinedAttr<I32Attr, [IntPositive]>:$residents);
  let assemblyFormat = "$produces `for` $consumers `among` $residents attr-dict";
}

class Fly_SignalOp<string mnemonic> : Fly_GpuOp<mnemonic> {
  code signalFormat = "$shared `[` $signal `]`";
  code typesFormat = "attr-dict `:` qualified(type($shared)) `,` type($signal)";
  let hasVerifier = 1;
}

def Fly_SignalInitOp : Fly_SignalOp<"signal_init"> {
  let summary = "makes eight bytes of shared memory a signal, which ends a lap after some arrivals";
  let description = [{
    `signal` is their offset, a multiple of eight. One thread runs this and then a fly.matrix_fence.
    The others may use the signal after a fly.barrier.
  }];
  let arguments = (ins Fly_Pointer:$shared, Fly_Offset:$signal,
                       ConfinedAttr<I32Attr, [IntPositive]>:$arrivals);
  let assemblyFormat = signalFormat # " `for` $arrivals " # typesFormat;
}

def Fly_SignalArriveOp : Fly_SignalOp<"signal_arrive"> {
  let summary = "counts one arrival, and goes on";
  let description = [{
    What this thread has done so far comes before the end of the lap.
  }];
  let arguments = (ins Fly_Pointer:$shared, Fly_Offset:$signal);
  let assemblyFormat = signalFormat # " " # typesFormat;
}

def Fly_SignalWaitOp : Fly_SignalOp<"signal_wait"> {
  let summary = "waits until a lap has ended";
  let description = [{
    `lap` is its number modulo 2, so it must be the current lap or the one before.
  }];
  let arguments = (ins Fly_Pointer:$shared, Fly_Offset:$signal, I32:$lap);
  let assemblyFormat = signalFormat # " `lap` $lap " # typesFormat;
}

def Fly_BulkCopyOp : Fly_SignalOp<"bulk_copy"> {
  let summary = "starts copying device memory to shared memory, and arrives at a signal when done";
  let description = [{
    One thread starts it. `from` and `to` are elements at multiples of 16 bytes, and `bytes` is such a
    multiple. Until a thread has waited for that lap, it must leave the bytes at `to` alone.
  }];
  let arguments = (ins Fly_Pointer:$source, Fly_Offset:$from, Fly_Pointer:$shared, Fly_Offset:$to,
                       Fly_Offset:$signal, ConfinedAttr<I32Attr, [IntPositive]>:$bytes);
  let assemblyFormat = [{
    $bytes `from` $source `[` $from `]` `to` $shared `[` $to `]` `signal` $signal attr-dict
    `:` qualified(type($source)) `,` type($from) `,` qualified(type($shared)) `,` type($to) `,`
    type($signal)
  }];
}

def Fly_CopyStartOp : Fly_GpuOp<"copy_start"> {
  let summary = "starts copying `bytes` for each lane of the wave, from device to shared memory";
  let description = [{
    The whole wave takes part, with the same `from` and `to`, and copies one stretch that starts
    `displacement` bytes past each. `bytes` is the chip's `copyBytes`, and all are aligned to it. The
    bytes at `to` must be left alone until a fly.copy_wait of this wave, and by others until a
    fly.barrier after that.
  }];
  let arguments = (ins Fly_Pointer:$source, Fly_Offset:$from, Fly_Pointer:$shared, Fly_Offset:$to,
                       I32Attr:$displacement, ConfinedAttr<I32Attr, [IntPositive]>:$bytes);
  let assemblyFormat = [{
    $bytes `from` $source `[` $from `]` `to` $shared `[` $to `]` `+` $displacement attr-dict
    `:` qualified(type($source)) `,` type($from) `,` qualified(type($shared)) `,` type($to)
  }];
  let hasVerifier = 1;
}

def Fly_CopyWaitOp : Fly_GpuOp<"copy_wait"> {
  let summary = "waits until this wave's fly.copy_start ops have ended";
  let description = [{
    The whole wave takes part. It may wait for earlier reads of device memory too.
  }];
  let assemblyFormat = "attr-dict";
}

class Fly_FlagOp<string mnemonic> : Fly_GpuOp<mnemonic> {
  let arguments = (ins Fly_Pointer:$pointer, Fly_Offset:$offset, OptionalAttr<I32Attr>:$threads);
  let assemblyFormat = [{
    $pointer `[` $offset `]` attr-dict `:` qualified(type($pointer)) `,` type($offset)
  }];
  let hasVerifier = 1;
}

def Fly_PublishOp : Fly_FlagOp<"publish"> {
  let summary = "tells other blocks of all that this one has written to device memory";
  let description = [{
    The whole block takes part, as in a fly.barrier. It sets a flag: four aligned bytes of device
    memory, which an earlier launch has cleared.
  }];
}

def Fly_AwaitPublishedOp : Fly_FlagOp<"await_published"> {
  let summary = "waits for another block's fly.publish, and sees what that block wrote";
  let description = [{
    The whole block takes part, as in a fly.barrier. The other block must have a lower number, since
    a chip starts its blocks in that order and may have no room for a later one.
  }];
}

def Fly_PriorityOp : Fly_GpuOp<"priority"> {
  let summary = "lets this wave go before the others of its SIMD, or no longer";
  let description = [{
    It changes no value.
  }];
  let arguments = (ins BoolAttr:$raised);
  let assemblyFormat = "$raised attr-dict";
}

def Fly_ShuffleXorOp : Fly_GpuOp<"shuffle_xor"> {
  let summary = "the value of the thread whose id differs by `mask`; the whole wave takes part";
  let description = [{
    `mask` is below the wave's size, and the ids differ in just its bits.
  }];
  let arguments = (ins I32:$value, I32Attr:$mask);
  let results = (outs I32:$result);
  let assemblyFormat = "$value `,` $mask attr-dict";
  let hasVerifier = 1;
}

def Fly_FmaPairOp : Fly_GpuOp<"fma_pair", [Pure]> {
  let summary = "a * b + c, rounded once, in each half of a word of two 16-bit floats";
  let description = [{
    `element` is `f16`, or `bf16` on a chip that `computesBFloatPairs`.
  }];
  let arguments = (ins I32:$a, I32:$b, I32:$c, TypeAttr:$element);
  let results = (outs I32:$result);
  let assemblyFormat = "$a `,` $b `,` $c `of` $element attr-dict";
  let hasVerifier = 1;
}

def Fly_DotPairOp : Fly_GpuOp<"dot_pair", [Pure]> {
  let summary = "`sum` plus the products of the 16-bit floats in each half of two words";
  let description = [{
    `element` is `f16` or `bf16`. The order and the roundings of the additions are the chip's. Only
    a chip with `dotColumns` is sure to have it.
  }];
  let arguments = (ins I32:$a, I32:$b, F32:$sum, TypeAttr:$element);
  let results = (outs F32:$result);
  let assemblyFormat = "$a `,` $b `,` $sum `of` $element attr-dict";
  let hasVerifier = 1;
}

def Fly_DotOp : Fly_TileOp<"dot", [Pure, AllTypesMatch<["weights", "activations"]>,
                                   AllTypesMatch<["sums", "result"]>]> {
  let summary = "adds the products of neighbouring lanes of integers to each lane of `sums`";
  let description = [{
    Two or four lanes of 8 or 16 bits go to each sum, which is exact but may wrap. Each operand has
    the range of its values, which also says how to read its bits. The products that go to one sum
    must fit it together, so an instruction that saturates may add them.

    With `squares`, 16 bytes of each operand are two rows of eight, and their four sums are those of
    each row of weights with each row of activations.
  }];
  let arguments = (ins FixedVectorOfRankAndType<[1], [I8, I16]>:$weights,
                       FixedVectorOfRankAndType<[1], [I8, I16]>:$activations, Fly_Bits:$sums,
                       DenseI64ArrayAttr:$weight_range, DenseI64ArrayAttr:$activation_range,
                       UnitAttr:$squares);
  let results = (outs Fly_Bits:$result);
  let assemblyFormat = [{
    $weights `in` $weight_range `,` $activations `in` $activation_range `,` $sums attr-dict
    `:` type($weights) `->` type($sums)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether all of an operand's values read right with a sign, or else without one.
    bool readsAs(::llvm::ArrayRef<int64_t> range, bool isSigned);
  }];
}

def Fly_BlockUnitOp : Fly_TileOp<"block_unit"> {
  let summary = "sets a CPU's matrix unit up for each fly.block_dot of so many terms; 0 frees it";
  let arguments = (ins ConfinedAttr<I32Attr, [IntNonNegative]>:$terms);
  let assemblyFormat = "$terms attr-dict";
}

def Fly_BlockDotOp : Fly_TileOp<"block_dot"> {
  let summary = "multiplies 32 rows of bytes by 32 columns of them, in a CPU thread's own memory";
  let description = [{
    The operands are offsets in bytes. Rows of `weights` lie `row_bytes` apart. `activations` has
    four terms of each column, and then the next four. It writes 32 rows of `i32` at `sums`, each of
    which starts as the row at `start`, or as zeros.
  }];
  let arguments = (ins Fly_Offset:$weights, Fly_Offset:$activations, Fly_Offset:$sums,
                       Optional<Fly_Offset>:$start, I32Attr:$terms, I64Attr:$row_bytes,
                       UnitAttr:$signed_weights, UnitAttr:$signed_activations);
  let assemblyFormat = "operands attr-dict `:` type(operands)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The rows and the columns; and the most terms of one instruction.
    static constexpr int64_t kSide = 32, kStepTerms = 64;
  }];
}

class Fly_MultiplyOp<string mnemonic> : Fly_GpuOp<mnemonic, [AllTypesMatch<["sums", "result"]>]> {
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let hasVerifier = 1;
  code rowGetter = [{
    const MatrixInstruction &getRow() { return *findMatrixInstruction(getInstruction()); }
  }];
}

def Fly_MatrixStepOp : Fly_MultiplyOp<"matrix_step"> {
  let summary = "a matrix instruction of one wave; the whole wave takes part";
  let description = [{
    Adds products of weights and activations to `sums`. `instruction` names a row of
    MatrixInstructions.cpp, which gives the types and says which lane has what. The operands are
    packed into words, and `weights` holds this lane's part of each of its rows, one after the other.

    An instruction that `isScaled` takes a word of E8M0 scales for each operand, and uses their
    `scale_byte`.
  }];
  let arguments = (ins Fly_Bits:$weights, Fly_Bits:$activations, FixedVectorOfRank<[1]>:$sums,
                       StrAttr:$instruction, Variadic<I32>:$scales,
                       DefaultValuedAttr<ConfinedAttr<I32Attr, [IntMaxValue<3>]>, "0">:$scale_byte);
  let assemblyFormat = [{
    $instruction $weights `,` $activations `,` $sums (`scales` $scales^)? attr-dict
    `:` type($weights) `,` type($activations) `->` type($result)
  }];
  let extraClassDeclaration = rowGetter;
}

def Fly_MatrixStartOp : Fly_MultiplyOp<"matrix_start"> {
  let summary = "starts a fly.matrix_step of a group of waves, for many columns at once";
  let description = [{
    The activations stay in shared memory, as words by position in the step, then by column of a
    `panel`, then by slot. They start at a multiple of 16 bytes, and `offset` is the same in the
    whole group.
    `sums` are those of all tiles of columns, end to end. The result is in flight: only one other
    fly.matrix_start, or a fly.matrix_wait, may take it.
  }];
  let arguments = (ins Fly_Bits:$weights, Fly_Pointer:$pointer, Fly_Offset:$offset,
                       I64Attr:$displacement, FixedVectorOfRank<[1]>:$sums, StrAttr:$instruction,
                       OptionalAttr<I32Attr>:$panel);
  let assemblyFormat = [{
    $instruction $weights `,` $pointer `[` $offset `]` `+` $displacement `,` $sums attr-dict
    `:` type($weights) `,` qualified(type($pointer)) `,` type($offset) `->` type($result)
  }];
  let extraClassDeclaration = rowGetter # [{ unsigned getColumns(); }];
}

def Fly_MatrixWaitOp : Fly_GpuOp<"matrix_wait", [SameOperandsAndResultType]> {
  let summary = "the sums, once all started steps have ended";
  let description = [{
    The whole group of waves takes part. It ends every step that this wave has started, and only
    then may their activations be overwritten.
  }];
  let arguments = (ins FixedVectorOfRank<[1]>:$sums);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = "$sums attr-dict `:` type($sums)";
  let hasVerifier = 1;
}

def Fly_MatrixFenceOp : Fly_GpuOp<"matrix_fence"> {
  let summary = "lets a fly.matrix_start after the next barrier see this thread's shared writes";
  let description = [{
    The matrix unit reads shared memory by a path of its own, which a barrier alone does not order.
    Each thread that wrote activations runs this after its writes and before the barrier.
  }];
  let assemblyFormat = "attr-dict";
}

def Fly_UniformOp : Fly_GpuOp<"uniform"> {
  let summary = "a value that the whole wave has, so that it may live in a scalar register";
  let description = [{
    The whole wave takes part, and every lane must bring the same value.
  }];
  let arguments = (ins I32:$value);
  let results = (outs I32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Fly_MaskAndFlipOp : Fly_GpuOp<"mask_and_flip", [Pure]> {
  let summary = "(word & mask) ^ flip, which some chips do in one instruction";
  let description = [{
    A target keeps it as one step, where LLVM would merge its constants into other ops.
  }];
  let arguments = (ins I32:$word, I32:$mask, I32:$flip);
  let results = (outs I32:$result);
  let assemblyFormat = "$word `,` $mask `,` $flip attr-dict";
}
