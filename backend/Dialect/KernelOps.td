// The kernel level: a pure function from an index to values. It knows no lanes, tiles or chips.

include "Dialect/Base.td"

def Fly_KernelOp : Fly_Op<"kernel", [IsolatedFromAbove, Symbol, NoTerminator, SingleBlock]> {
  let summary = "one launch";
  let description = [{
    The arguments are tensors, then size symbols (`index`, at least 1), then run-time integers
    (`i64`). No tensor is both loaded and stored. Unless `wide` is set, every size, offset and
    element count is below 2^31. Every SSA integer inside is signless.

    Scheduling replaces tensors with pointers and sets `work`, the number of work items as a
    function of the size symbols, `item_size`, the elements that one item covers, and on a GPU the
    `threads` of a block and, for a product, the `turn_size`: the weights that a block decodes in
    one turn of its loop. A kernel of products alone may say how many `product_blocks` it typically has.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, UnitAttr:$wide,
                       OptionalAttr<AffineMapAttr>:$work, OptionalAttr<I64Attr>:$item_size,
                       OptionalAttr<I64Attr>:$threads, OptionalAttr<I64Attr>:$turn_size,
                       OptionalAttr<I64Attr>:$product_blocks);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The arguments that are size symbols, in order.
    ::llvm::SmallVector<::mlir::Value> getSizeSymbols();
    /// Whether it holds the tile level's ops, in place of the kernel level's.
    bool isScheduled() { return getWork().has_value(); }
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
  }];
  let arguments = (ins Fly_ReduceKind:$kind, UnitAttr:$position, Variadic<Index>:$extents);
  let results = (outs AnyTypeOf<[AnySignlessInteger, F32, F64]>:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $kind (`position` $position^)? ` ` `[` $extents `]` $bodyRegion attr-dict `:` type($result)
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{ ::mlir::Value getYielded(); }];
}

def Fly_ContractOp : Fly_Op<"contract", [HasParent<"KernelOp">, SingleBlock,
                                         RecursiveMemoryEffects]> {
  let summary = "a batch of matrix products, with a prologue for each operand and an epilogue";
  let description = [{
    `lhs` gives one activation for each `(batch, m, k)`, and `rhs` gives one or more weights for each
    `(batch, n, k)`. Each weight has an accumulator: the sum over `k` of the activation times that
    weight. `epilogue` takes `(batch, m, n)` and the accumulators, and stores the outputs.

    `lhs_type` and `rhs_type` are storage types, so they carry each operand's sign, and the prologues
    yield their SSA types. Two floats of one type accumulate in `f32`, in any fixed order, and may
    keep more precision than the ops say. Two 8-bit integers accumulate exactly, modulo 2^32, in `i32`.

    After its activation, `lhs` may yield values that do not depend on `k`, such as a quantiser's
    scale. The epilogue takes them after the accumulators.

    If it is `narrow`, a schedule may multiply the operands' codes, and apply their scales to the sums.

    `typical_m` is the `m` that the schedule should suit, or the `batches` where `m` is 1. `variant`
    picks a schedule other than the default. Neither limits the sizes that the kernel is right for.

    With a `phase`, it is one of several launches that do all this between them, in panels of `panel`
    columns. They share the `workspace`, which has these in order:

    - With a `tile`: the activations, staged in tiles of that many terms.
    - With several `splits` of `k`: the sums of each. With `streams`, the blocks of the launch that
      deal out all its turns: the sums that they hand each other.
    - If it is `grouped`: the batches, sorted into panels that share their weights. `m` is then 1.
  }];
  let arguments = (ins Index:$batches, Index:$m, Index:$n, Index:$k, TypeAttr:$lhs_type,
                       TypeAttr:$rhs_type, ConfinedAttr<I32Attr, [IntPositive]>:$typical_m,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$variant,
                       Variadic<Fly_MemRef>:$workspace, OptionalAttr<Fly_Phase>:$phase,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$panel,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$tile,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$splits,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$streams,
                       UnitAttr:$grouped, UnitAttr:$narrow);
  let regions = (region SizedRegion<1>:$lhs, SizedRegion<1>:$rhs, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `[` $batches `,` $m `,` $n `,` $k `]` `for` $typical_m
    (`phase` $phase^ `in` $workspace `:` type($workspace))? `lhs` $lhs_type $lhs `rhs` $rhs_type $rhs
    `epilogue` $epilogue attr-dict
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Every region's first arguments are this many indices.
    static constexpr unsigned kIndices = 3;
    ::mlir::Value getActivation();
    ::mlir::OperandRange getWeights();
    ::mlir::Block::BlockArgListType getAccumulators();
    /// As `lhs` yields them, and as the epilogue takes them.
    ::mlir::OperandRange getColumnValues();
    ::mlir::Block::BlockArgListType getColumnArguments();
  }];
}

def Fly_AttendOp : Fly_Op<"attend", [HasParent<"KernelOp">, SingleBlock, RecursiveMemoryEffects]> {
  let summary = "two products with a softmax between them, for each of some groups";
  let description = [{
    `query` gives an operand for each `(group, m, k)`, `key` for each `(group, n, k)` and `value` for
    each `(group, n, d)`, all of one 16-bit float. `score` takes `(group, m, n)` and the sum over `k`
    of query times key, and gives an `f32`.

    The schedule deals the keys out among `parts`. For each `(group, m, d, part)`, `epilogue` takes a
    sum, a total and a top, and stores the outputs. The top is the part's highest score, or the
    lowest finite `f32` if that is higher. A key's weight is e to the power of its score less the
    top. The total is of the weights, and the sum is of the weights times the values. There, a weight
    may be rounded to the operands' type.

    `typical_groups` is what the schedule should suit. The kernel is right for any number.
  }];
  let arguments = (ins Index:$groups, Index:$m, Index:$n, Index:$k, Index:$d, Index:$parts,
                       TypeAttr:$operand_type, ConfinedAttr<I32Attr, [IntPositive]>:$typical_groups);
  let regions = (region SizedRegion<1>:$query, SizedRegion<1>:$key, SizedRegion<1>:$score,
                        SizedRegion<1>:$value, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `[` $groups `,` $m `,` $n `,` $k `,` $d `]` `in` $parts `for` $typical_groups `of` $operand_type
    `query` $query `key` $key `score` $score `value` $value `epilogue` $epilogue attr-dict
  }];
  let hasRegionVerifier = 1;
}

def Fly_YieldOp : Fly_Op<"yield", [ParentOneOf<["ReduceOp", "ContractOp", "AttendOp"]>, Pure,
                                   Terminator]> {
  let summary = "the term of a fly.reduce, the operands of a product, or an epilogue's end";
  let arguments = (ins Variadic<AnyTypeOf<[AnySignlessInteger, F16, BF16, F32, F64]>>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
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

def Fly_StoreOp : Fly_Op<"store", [ParentOneOf<["MapOp", "ContractOp", "AttendOp"]>,
                                   Fly_ValueOfStorage<"value">]> {
  let summary = "sets the element at an offset, which no other index may set";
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
