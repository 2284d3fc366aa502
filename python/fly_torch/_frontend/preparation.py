"""Edits that change no result, and without which a region could not replace its nodes."""

import contextlib
import functools
from typing import Any

import sympy
import torch
from torch._inductor.pattern_matcher import CallFunctionVarArgs
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fly_torch._formats.bits import unpack_op
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.region import SymbolSource, find_symbols
from fly_torch._frontend.sizes import UnsupportedError, evaluate, to_formula
from fly_torch._frontend.translate.expr import require, value_of

aten = torch.ops.aten


def _write_arguments_last(graph: Graph) -> None:
    """A kernel runs where its result is made, which must be before its inputs are overwritten."""
    output = graph.output_node()
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if node.all_input_nodes[0].op == "placeholder" and set(node.users) <= {output}:
            output.prepend(node)


def _take_size_from_arguments(size: Node, sources: dict[sympy.Symbol, SymbolSource]) -> None:
    used: list[SymbolSource] = []

    def number_of(symbol: sympy.Symbol) -> int:
        require(symbol in sources and sources[symbol][0].op == "placeholder", "it depends on data")
        used.append(sources[symbol])
        return len(used) - 1

    formula, call = to_formula(value_of(size), number_of), functools.partial(call_before, size)
    symbols = [node if dim is None else call(aten.sym_size.int, node, dim) for node, dim in used]
    replacement = evaluate(formula, symbols, combine=call)
    for user in list(size.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda each: replacement if each is size else each
        )


def _inline_unpacking(graph: Graph) -> None:
    """As a decomposition it would turn Inductor's graph cache off."""
    op = torch.ops.fly.unpack.default
    for node in graph.find_nodes(op="call_function", target=op):
        match: Any = CallFunctionVarArgs(op).match(node)
        names = (argument.name for argument in op._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        nodes = {name: each for name, each in given.items() if isinstance(each, Node)}

        def inlined(*values: Any, given: Any = given, nodes: Any = nodes) -> torch.Tensor:
            return unpack_op(**given | dict(zip(nodes, values, strict=True)))

        with V.set_fake_mode(value_of(node).fake_mode):
            match.replace_by_example(inlined, list(nodes.values()))


def prepare_graph(graph: Graph) -> None:
    # Export checks the operand of every cast, which would have it stored. Inductor drops these too.
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    _inline_unpacking(graph)
    _write_arguments_last(graph)
    # Asking a decoded tensor for its size would have it stored.
    sources = find_symbols(graph)
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size.all_input_nodes[0].op != "placeholder":
            with contextlib.suppress(UnsupportedError):
                _take_size_from_arguments(size, sources)
    graph.eliminate_dead_code()
