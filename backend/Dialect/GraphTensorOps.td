// The vocabulary that a framework's ops are spelled in. Each op means what it means in PyTorch eager.
// A verifier compares only sizes that are constant: the framework may know more of the others.

include "Dialect/GraphBase.td"

def Graph_NumberOp : Graph_Op<"number", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "a Python bool, integer or float, which takes part in promotion as one";
  let arguments = (ins TypedAttrInterface:$value);
  let results = (outs Graph_Number:$result);
  let assemblyFormat = "attr-dict $value";
  let builders = [OpBuilder<(ins "::mlir::TypedAttr":$value), [{
    build($_builder, $_state, value.getType(), value);
  }]>];
}

class Graph_TensorOp<string mnemonic, string format, list<Trait> traits = []>
    : Graph_Op<mnemonic, !listconcat([Pure, ParentOneOf<["NodeOp", "KernelOp"]>], traits)> {
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = format # " attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Graph_ConstantOp : Graph_TensorOp<"constant", "$bytes"> {
  let summary = "a tensor of constant sizes, from its row-major little-endian bytes in hexadecimal";
  let arguments = (ins StrAttr:$bytes);
}

def Graph_EmptyOp : Graph_TensorOp<"empty", ""> {
  let summary = "a tensor whose elements may have any values";
  let hasVerifier = 0;
}

def Graph_IotaOp : Graph_TensorOp<"iota", ""> {
  let summary = "the vector 0, 1, 2 and so on";
}

def Graph_ElementwiseOp : Graph_TensorOp<"elementwise", "$function $inputs"> {
  let summary = "a function of operands that are broadcast and promoted as in eager";
  let description = [{
    The result is eager's bit for bit, so a 16-bit float op rounds. `exponent` is that of `frexp`.
    `exp2_whole` is defined for whole numbers only, where it is exact. A transcendental function is
    instead within one unit in the last place of its true value.
  }];
  let arguments = (ins Graph_Function:$function, Variadic<Graph_Operand>:$inputs);
  let extraClassDeclaration = [{
    bool isTranscendental() {
      return getFunction() >= Function::exp_ && getFunction() <= Function::pow_;
    }
  }];
}

def Graph_ConvertOp : Graph_TensorOp<"convert", "$source"> {
  let summary = "converts to the result's dtype, and broadcasts to its shape";
  let description = [{ `revised` picks the conversion to 8-bit floats of torch releases after 2.11. }];
  let arguments = (ins Graph_Operand:$source, UnitAttr:$revised);
}

def Graph_ReshapeOp : Graph_TensorOp<"reshape", "$source"> {
  let summary = "the same elements in the same row-major order";
  let arguments = (ins Graph_Tensor:$source);
}

def Graph_PermuteOp : Graph_TensorOp<"permute", "$source $dims"> {
  let summary = "dimension `i` of the result is dimension `dims[i]` of the source";
  let arguments = (ins Graph_Tensor:$source, DenseI64ArrayAttr:$dims);
}

def Graph_SliceOp : Graph_TensorOp<"slice", "$source `from` $start `by` $step `dim` $dim"> {
  let summary = "index `i` along a dimension is the source's `start + i * step`, which exists";
  let arguments = (ins Graph_Tensor:$source, I64Attr:$dim, Graph_Size:$start, Graph_Size:$step);
}

def Graph_FlipOp : Graph_TensorOp<"flip", "$source $dims"> {
  let summary = "reverses some dimensions";
  let arguments = (ins Graph_Tensor:$source, DenseI64ArrayAttr:$dims);
}

def Graph_RepeatOp : Graph_TensorOp<"repeat", "$source"> {
  let summary = "tiles the last dimensions of the result with the source";
  let arguments = (ins Graph_Tensor:$source);
}

def Graph_UnfoldOp : Graph_TensorOp<"unfold", "$source `by` $step `dim` $dim"> {
  let summary = "windows along a dimension, `step` apart; the new last dimension runs through each";
  let arguments = (ins Graph_Tensor:$source, I64Attr:$dim, Graph_Size:$step);
}

def Graph_BitcastOp : Graph_TensorOp<"bitcast", "$source"> {
  let summary = "the little-endian bytes of each row, as another dtype";
  let arguments = (ins Graph_Tensor:$source);
}

def Graph_CatOp : Graph_TensorOp<"cat", "$pieces `dim` $dim"> {
  let summary = "joins tensors of one dtype along a dimension";
  let arguments = (ins Variadic<Graph_Tensor>:$pieces, I64Attr:$dim);
}

def Graph_SetSliceOp
    : Graph_TensorOp<"set_slice", "$base `,` $piece `from` $start `by` $step `dim` $dim"> {
  let summary = "`base`, with `piece` in place of a slice";
  let arguments = (ins Graph_Tensor:$base, Graph_Tensor:$piece, I64Attr:$dim, Graph_Size:$start,
                       Graph_Size:$step);
}

def Graph_IndexOp : Graph_TensorOp<"index", "$source `,` $indices `dims` $dims `at` $place"> {
  let summary = "advanced indexing";
  let description = [{
    `indices` are broadcast together and index the rising `dims`. Their dimensions stand in the result
    from `place` on, among the source's others. With `wraps` a negative index counts from the end.
    An index out of range is a fault.
  }];
  let arguments = (ins Graph_Tensor:$source, Variadic<Graph_Tensor>:$indices,
                       DenseI64ArrayAttr:$dims, I64Attr:$place, UnitAttr:$wraps);
}

def Graph_PutOp
    : Graph_TensorOp<"put", "$source `,` $piece `,` $indices `dims` $dims `at` $place"> {
  let summary = "`source`, with `piece` in place of what the same `graph.index` would read";
  let description = [{
    A negative index counts from the end. An element that two indices name gets either value.

    In a kernel it is a result that nothing reads, and `source` is an argument that nothing else
    reads. That argument is written in place.
  }];
  let arguments = (ins Graph_Tensor:$source, Graph_Tensor:$piece, Variadic<Graph_Tensor>:$indices,
                       DenseI64ArrayAttr:$dims, I64Attr:$place);
}

def Graph_GatherOp : Graph_TensorOp<"gather", "$source `,` $indices `dim` $dim"> {
  let summary = "takes the index along a dimension from `indices`; one out of range is a fault";
  let arguments = (ins Graph_Tensor:$source, Graph_Tensor:$indices, I64Attr:$dim);
}

def Graph_ReduceOp : Graph_TensorOp<"reduce", "$reduction $source $dims"> {
  let summary = "reduces the rising `dims`, which the result lacks";
  let description = [{
    `argmin` and `argmax` give the row-major position of the first extreme value. The others convert
    each term to the result's dtype first. A sum of floats has a fixed order of its own.
  }];
  let arguments = (ins Graph_Reduction:$reduction, Graph_Tensor:$source, DenseI64ArrayAttr:$dims);
  let extraClassDeclaration = [{
    bool findsPosition() { return getReduction() >= Reduction::argmin_; }
  }];
}

def Graph_ProductOp : Graph_TensorOp<"product", "$lhs `,` $rhs (`plus` $bias^)?"> {
  let summary = "a matrix product, or a batch of them, plus a bias that is broadcast";
  let description = [{
    `[m, k]` times `[k, n]`, or `[b, m, k]` times `[b, k, n]`, of one dtype. The sum and the bias
    round once, to the result's dtype, which is the operands' or `float32`. The product may keep more
    precision than the ops before it say.

    It is `narrow` if the user has quantised its activations. Such a product may also be of two
    8-bit integers of any signs, and is then exact in `int32`.

    Fusion sets `weight`, the operand that is decoded, and `weight_order`, in which eager would store
    it. `variant` picks a schedule that a search found for the batch `tuned_batch`.
  }];
  let arguments = (ins Graph_Tensor:$lhs, Graph_Tensor:$rhs, Optional<Graph_Tensor>:$bias,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<1>]>>:$weight,
                       OptionalAttr<DenseI64ArrayAttr>:$weight_order,
                       DefaultValuedAttr<I64Attr, "0">:$tuned_batch,
                       DefaultValuedAttr<I64Attr, "0">:$variant, UnitAttr:$narrow);
  let extraClassDeclaration = [{
    /// These need `weight`.
    unsigned getWeightSide() { return *getWeight(); }
    ::mlir::Value getWeights() { return getOperand(getWeightSide()); }
    ::mlir::Value getActivations() { return getOperand(1 - getWeightSide()); }
    /// The number of activations for each weight, and of weights for each activation.
    ::mlir::AffineExpr getBatch() { return getType().getSizes().take_back(2)[1 - getWeightSide()]; }
    ::mlir::AffineExpr getRows() { return getType().getSizes().take_back(2)[getWeightSide()]; }
    ::mlir::AffineExpr getDepth() { return getLhs().getType().getSizes().back(); }
  }];
}

def Graph_AttentionOp : Graph_TensorOp<"attention",
    "$queries `,` $keys `,` $values (`mask` $mask^)? (`keeps` $keeps^)? (`sinks` $sinks^)? "
    # "`scale` $scale", [AttrSizedOperandSegments]> {
  let summary = "the mean of values, weighted by the softmax of queries times keys";
  let description = [{
    `[b, h, m, k]`, `[b, h, n, k]` and `[b, h, n, d]`, of one 16-bit float, give `[b, h, m, d]`. The
    mask is `[b, h, m, n]`: it is added to the scaled scores, or says which count. Before that, a
    score becomes 0 where `keeps`, of the same shape, is false. `m`, `k` and `d` are constant.

    `sinks` is `[b, h, m]`: one more score for each row, with no value. With it the softmax is as
    written, so a row whose scores are all minus infinity gives NaNs. Without it that gives zeros.

    With several `parts` the keys are dealt out among them, and the result is `[b, h, m, d, 3, parts]`
    in `float32`: each part's sum, total and top, as `fly.attend` has them.

    In a kernel it is the only result.
  }];
  let arguments = (ins Graph_Tensor:$queries, Graph_Tensor:$keys, Graph_Tensor:$values,
                       Optional<Graph_Tensor>:$mask, Optional<Graph_Tensor>:$keeps,
                       Optional<Graph_Tensor>:$sinks, F64Attr:$scale,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$parts);
  let extraClassDeclaration = [{ static constexpr int64_t kFigures = 3; }];
}
