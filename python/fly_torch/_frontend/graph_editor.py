"""Adds nodes to a traced graph, with the fake values that later passes expect."""

from typing import Any

from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

from fly_torch._frontend.nodes import tensors_of
from fly_torch._frontend.translate.expr import value_of


def call_before(place: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts a call that is attributed to the same source line and pass as `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    for key in ("stack_trace", "partitioner_tag"):
        if key in place.meta:
            node.meta[key] = place.meta[key]
    fake_mode = detect_fake_mode(tensors_of(place) or tensors_of(place.all_input_nodes[0]))
    assert fake_mode is not None
    with fake_mode:
        node.meta["val"] = target(*map_arg(node.args, value_of), **kwargs)
    return node
