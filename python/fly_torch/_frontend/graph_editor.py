"""Edits a traced graph, and keeps the fake values and the tags that later passes expect."""

import heapq
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fly_torch._frontend.nodes import tensors_of
from fly_torch._frontend.translate.expr import value_of

_ORIGIN_KEYS = ("stack_trace", "partitioner_tag", "custom")
# Activation checkpointing's.
_RECOMPUTE_KEYS = ("recompute", "ac_graph_id", "has_backward_hook")


def call_before(place: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts a call that has the source line, the pass and the checkpoint of `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    example: Any = (tensors_of(place) or tensors_of(place.all_input_nodes[0]))[0]
    with example.fake_mode:
        value = node.meta["val"] = target(
            *map_arg(node.args, value_of), **map_arg(node.kwargs, value_of)
        )
    is_size = isinstance(value, int | torch.SymInt)
    for key in _ORIGIN_KEYS if is_size else (*_ORIGIN_KEYS, *_RECOMPUTE_KEYS):
        if key in place.meta:
            node.meta[key] = place.meta[key]
    return node


def restore_order(graph: Graph) -> None:
    """Delays each node that stands before one of its inputs, and no other."""
    nodes, output = list(graph.nodes), graph.output_node()
    positions = {node: position for position, node in enumerate(nodes)}
    missing = {node: len(node.all_input_nodes) for node in nodes}
    ready = [position for position, node in enumerate(nodes) if not missing[node]]
    while ready:
        node = nodes[heapq.heappop(ready)]
        if node is not output:
            output.prepend(node)
        for user in node.users:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, positions[user])
