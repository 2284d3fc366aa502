// The ops that hold tensor ops: a framework's graph before fusion, and its kernels after.

include "Dialect/GraphBase.td"

class Graph_HolderOp<string mnemonic, list<Trait> traits>
    : Graph_Op<mnemonic, traits # [SingleBlock, OpAsmOpInterface]> {
  let regions = (region SizedRegion<1>:$bodyRegion);
  let hasRegionVerifier = 1;
  code holderMembers = [{
    static ::llvm::StringRef getDefaultDialect() { return "graph"; }
    ::mlir::OperandRange getYielded() { return getBody()->back().getOperands(); }
  }];
  let extraClassDeclaration = holderMembers;
}

def Graph_FuncOp : Graph_HolderOp<"func", [IsolatedFromAbove, Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "a graph of a framework's ops, in an order in which they can run";
  let description = [{
    The graph that is being compiled has `examples`: the value that each size symbol had when it was
    traced, which costs are worked out for. It has no arguments, as its inputs are opaque ops. With
    `takes_all`, no other compiler stands by for float work, and with `strict`, none for integer work.
    Any other function is what a `graph.call` computes. All the functions of a module share their
    size symbols.

    `default_float` names the dtype that a Python float takes beside integers.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, OptionalAttr<DenseI64ArrayAttr>:$examples,
                       DefaultValuedStrAttr<StrAttr, "float32">:$default_float, UnitAttr:$takes_all,
                       UnitAttr:$strict);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $bodyRegion";
}

def Graph_NodeOp : Graph_HolderOp<"node", [HasParent<"FuncOp">]> {
  let summary = "one op of the framework, spelled in tensor ops";
  let description = [{
    Fusion takes a node whole, or leaves it to the framework, which knows it by `id`. The body reads
    the function's values directly. `needs` are the further values that the framework's own op takes.
    A `view` shares the memory of what it reads. Only nodes of one `phase` are results of one kernel.

    The framework cannot compute an `opened` node, so it ends up in a kernel unless it only reshapes.
    An `inner` one is a step on the way to the op `id`, and not its result. `fault` says what an
    index out of range means to the user.
  }];
  let arguments = (ins I64Attr:$id, Graph_Layout:$layout, Variadic<AnyType>:$needs, UnitAttr:$view,
                       UnitAttr:$opened, UnitAttr:$inner, DefaultValuedAttr<I64Attr, "0">:$phase,
                       OptionalAttr<StrAttr>:$fault);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = [{
    $id qualified($layout) (`needs` `(` $needs^ `:` type($needs) `)`)? $bodyRegion attr-dict `:`
    qualified(type($result))
  }];
}

def Graph_OpaqueOp : Graph_Op<"opaque", [HasParent<"FuncOp">]> {
  let summary = "an op that only the framework can compute, so that fusion sees what it depends on";
  let description = [{
    The result is a tensor with a `layout`, an `i64`, or `none` for anything else. An `input` is an
    argument of the graph, and a `gradient` is one that exists only in the backward pass. An `impure`
    op runs even if nothing reads it. The framework's compiler fuses a `fusible` one with the work
    before it. `reason` says why a node was refused.
  }];
  let arguments = (ins I64Attr:$id, Variadic<AnyType>:$inputs, OptionalAttr<Graph_Layout>:$layout,
                       UnitAttr:$input, UnitAttr:$gradient, UnitAttr:$impure, UnitAttr:$fusible,
                       OptionalAttr<StrAttr>:$reason);
  let results = (outs AnyTypeOf<[Graph_Tensor, I64, NoneType]>:$result);
  let assemblyFormat = [{
    $id `(` $inputs `)` attr-dict `:` functional-type($inputs, $result)
  }];
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "int64_t":$id, "::mlir::ValueRange":$inputs,
                                 "LayoutAttr":$layout), [{
    build($_builder, $_state, type, id, inputs, layout, false, false, false, false, nullptr);
  }]>];
  let hasVerifier = 1;
}

def Graph_CallOp : Graph_Op<"call", [HasParent<"FuncOp">,
                                     DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "one of our own ops, which a function defines";
  let description = [{
    The results are new row-major tensors, which the framework knows by `ids`. `phase` and `fault`
    pass to the nodes that the call opens into.
  }];
  let arguments = (ins FlatSymbolRefAttr:$callee, Variadic<Graph_Tensor>:$inputs,
                       DenseI64ArrayAttr:$ids, Graph_Layout:$layout,
                       DefaultValuedAttr<I64Attr, "0">:$phase, OptionalAttr<StrAttr>:$fault);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let assemblyFormat = [{
    $ids qualified($layout) $callee `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)
  }];
}

def Graph_KernelOp : Graph_HolderOp<"kernel", [IsolatedFromAbove, Symbol]> {
  let summary = "the tensor ops of one launch";
  let description = [{
    The arguments are tensors and then run-time integers. The kernel has `symbols` size symbols of
    its own. `host_scalars` are the positions of 0-dim arguments that stay on the CPU while the kernel
    runs on another `device`. The results are stored densely in the `orders`.

    `sections` has the number of results in each section, unless there is only one. A section's
    results have one shape, and one loop stores them. Sections run side by side.

    Its products, if it has any, share their activations, and none reads another. If a section reads
    products, each element reads them in one column: for one row of the activations.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrAttr:$device,
                       TypedArrayAttrBase<DenseI64ArrayAttr, "orders">:$orders,
                       DefaultValuedAttr<I64Attr, "0">:$symbols,
                       DefaultValuedStrAttr<StrAttr, "float32">:$default_float,
                       OptionalAttr<DenseI64ArrayAttr>:$host_scalars, OptionalAttr<StrAttr>:$fault,
                       OptionalAttr<DenseI64ArrayAttr>:$sections);
  let assemblyFormat = "$sym_name `on` $device attr-dict-with-keyword $bodyRegion";
  let extraClassDeclaration = holderMembers # [{
    ::mlir::Block::BlockArgListType getTensors();
    ::mlir::Block::BlockArgListType getIntegers();
    bool isHostScalar(::mlir::Value value);
    ::llvm::ArrayRef<int64_t> getOrder(size_t result);
    /// The results of each section.
    ::llvm::SmallVector<::mlir::OperandRange> getResultsBySection();
  }];
}

def Graph_LaunchOp : Graph_Op<"launch", [HasParent<"FuncOp">,
                                         DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "runs a kernel";
  let description = [{
    `symbols` are the function's size symbols that the kernel's stand for. For each result, `ids` has
    the framework's op that it comes from, and `replaces` has that op if the result is its value, or
    else -1. `sources` are all the ops that the kernel has a part of.
  }];
  let arguments = (ins FlatSymbolRefAttr:$callee, Variadic<Graph_Operand>:$inputs,
                       DenseI64ArrayAttr:$symbols, TypedArrayAttrBase<Graph_Layout, "layouts">:$layouts,
                       DenseI64ArrayAttr:$ids, DenseI64ArrayAttr:$replaces, DenseI64ArrayAttr:$sources);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let assemblyFormat = [{
    $callee `(` $inputs `)` $symbols attr-dict `:` functional-type($inputs, $outputs)
  }];
}

def Graph_YieldOp : Graph_Op<"yield", [ParentOneOf<["FuncOp", "NodeOp", "KernelOp"]>, Pure,
                                       Terminator]> {
  let summary = "the results of a function, a node or a kernel";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}
