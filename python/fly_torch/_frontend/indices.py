"""Checks the indices of lookups that were left to Inductor. On a CPU, its own check of one that is
out of range ends the process."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fly_torch._frontend.fusion import fuse
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.translate.expr import value_of

aten, prims = torch.ops.aten, torch.ops.prims


def _checked(lookup: Node, index: Node, dim: int, steps: list[Node]) -> Node:
    """The index plus a zero, which our kernel gives only if every position is in range."""
    call = functools.partial(call_before, lookup)
    table = lookup.all_input_nodes[0]
    size = value_of(table).shape[dim]
    if not isinstance(size, int):
        size = call(aten.sym_size.int, table, dim % value_of(table).ndim)
    # Only indexing counts a negative position from the end.
    wraps = lookup.target is aten.index.Tensor
    from_start = call(aten.add.Tensor, index, size) if wraps else index
    below, above = call(aten.lt.Scalar, from_start, 0), call(aten.ge.Scalar, index, size)
    is_bad = call(aten.any.default, call(aten.logical_or.default, below, above))

    # A kernel checks no position in a table whose entries are all alike.
    counting = {"start": 0, "step": 1, "dtype": torch.int64, "requires_grad": False}
    pair = call(prims.iota.default, 2, device=value_of(index).device, **counting)
    number = call(prims.convert_element_type.default, is_bad, torch.int64)
    position = call(aten.mul.Tensor, number, 2)
    zero = call(aten.index.Tensor, pair, [position])
    steps += [pair, number, position, zero]
    return call(aten.add.Tensor, index, zero)


def check_indices(graph: Graph, left: Iterable[Node]) -> None:
    lookups = (aten.index.Tensor, aten.embedding.default, aten.gather.default)
    steps: list[Node] = []
    for node in left:
        if node.target not in lookups or not node.users or value_of(node).device.type != "cpu":
            continue
        args: Any = node.args
        if node.target is aten.embedding.default:
            node.update_arg(1, _checked(node, args[1], 0, steps))
        elif node.target is aten.gather.default:
            node.update_arg(2, _checked(node, args[2], args[1], steps))
        else:
            indices = enumerate(args[1])
            node.update_arg(1, [each and _checked(node, each, dim, steps) for dim, each in indices])
    if steps:
        fuse(graph, takes_all=True, only=steps)
