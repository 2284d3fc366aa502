"""Edits that change no result, and without which a kernel could not replace its nodes."""

import contextlib
import functools

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.sizes import (
    SymbolSource,
    UnsupportedError,
    evaluate,
    expr_of,
    find_symbols,
    to_formula,
)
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

    formula = to_formula(expr_of(value_of(size)), number_of)
    call = functools.partial(call_before, size)
    symbols = [node if dim is None else call(aten.sym_size.int, node, dim) for node, dim in used]
    replacement = evaluate(formula, symbols.__getitem__, combine=call)
    for user in list(size.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda each: replacement if each is size else each
        )


def prepare_graph(graph: Graph) -> None:
    # Export checks the operand of every cast, which would have it stored. Inductor drops these too.
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    _write_arguments_last(graph)
    # Asking a decoded tensor for its size would have it stored.
    sources = find_symbols(graph)
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size.all_input_nodes[0].op != "placeholder":
            with contextlib.suppress(UnsupportedError):
                _take_size_from_arguments(size, sources)
    graph.eliminate_dead_code()
