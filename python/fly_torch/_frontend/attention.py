"""Attention of one token need not copy keys and values that several heads share: those heads are
as many rows of queries."""

import functools
import operator
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

_READS = (
    *(operator.getitem, operator.mul, operator.gt, operator.eq),
    *("expand", "reshape", "unsqueeze", "size", "contiguous"),
)


def _shape(node: Any) -> tuple[Any, ...]:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return tuple(example.shape) if isinstance(example, Tensor) else ()


def _has_shape(node: Any, *sizes: Any) -> bool:
    own = _shape(node)
    return len(own) == len(sizes) and all(
        statically_known_true(a == b) for a, b in zip(own, sizes, strict=True)
    )


def _behind(node: Any, method: str) -> Any:
    is_call = isinstance(node, Node) and node.op == "call_method" and node.target == method
    return node.args[0] if is_call else None


def _unrepeated(node: Any) -> Node | None:
    """`x` if the node is `x.expand(b, h, r, n, d).reshape(b, h * r, n, d)`."""
    expanded = _behind(node, "reshape")
    source: Node | None = _behind(expanded, "expand")
    if source is None or len(_shape(expanded)) != 5:
        return None
    batch, heads, repeats, *rest = _shape(expanded)
    fits = _has_shape(source, batch, heads, 1, *rest)
    return source if fits and _has_shape(node, batch, heads * repeats, *rest) else None


def _attend_in_groups(query: Any, keys: Any, values: Any, **options: Any) -> Any:
    rows = query.squeeze(2).unflatten(1, (keys.size(1), -1))
    result = F.scaled_dot_product_attention(rows, keys.squeeze(2), values.squeeze(2), **options)
    return result.flatten(1, 2).unsqueeze(2)


def _shares_one_mask(mask: Any) -> bool:
    return mask is None or all(statically_known_true(size == 1) for size in _shape(mask)[-3:-1])


def _operands_of(node: Node) -> tuple[Node, Node, Node] | None:
    """The query, and the keys and values before they were repeated."""
    options = node.kwargs
    if len(node.args) != 3 or options.get("is_causal") or options.get("dropout_p"):
        return None
    query, *repeated = cast(list[Node], node.args)
    keys, values = map(_unrepeated, repeated)
    if not (keys and values and _shares_one_mask(options.get("attn_mask"))):
        return None
    batch, heads, _, depth = _shape(repeated[0])
    fits = _has_shape(query, batch, heads, 1, depth)
    alike = _has_shape(values, *_shape(keys)[:3], *_shape(values)[3:])
    return (query, keys, values) if fits and alike else None


def group_queries(module: GraphModule) -> None:
    """Rewrites a graph of Dynamo's."""
    graph = module.graph
    proxy: Any = functools.partial(Proxy, tracer=GraphAppendingTracer(graph))
    is_changed = False
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if not (operands := _operands_of(node)):
            continue
        between = [each for each in graph.nodes if min(operands[1:]) < each < node]
        # A write would make a copy differ from its source.
        if any(each.target not in _READS for each in between):
            continue
        with graph.inserting_before(node):
            args, options = map_arg((operands, node.kwargs), proxy)
            grouped = _attend_in_groups(*args, **options).node
        grouped.meta = node.meta
        node.replace_all_uses_with(grouped)
        for each in (node, *reversed(between)):
            if not each.users:
                graph.erase_node(each)
        is_changed = True
    if is_changed:
        module.recompile()
