"""Attention of a few queries. Heads that share their keys and values are as many rows of queries,
so those need no copies. On a GPU the rows then take our own kernel."""

import functools
import operator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from fly_torch import _C
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.syntax import dtype_name

# With fewer keys most of a block would idle. No matrix instruction takes more queries.
_LEAST_KEYS, _MOST_QUERIES = 64, 16
_OPTIONS = ("attn_mask", "dropout_p", "is_causal")
_READS = (
    *(operator.getitem, operator.mul, operator.gt, operator.eq),
    *("expand", "reshape", "unsqueeze", "size", "contiguous"),
)


@torch.library.custom_op("fly::_attend", mutates_args=())
def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Fusion replaces it with a kernel. It runs only where its sizes have no formula."""
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale).contiguous()


@_attend.register_fake
def _attend_without_data(queries: Tensor, _keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return queries.new_empty(*queries.shape[:3], values.shape[3])


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _shape(node: Any) -> tuple[Any, ...]:
    example = _example(node)
    return tuple(example.shape) if isinstance(example, Tensor) else ()


def _has_shape(node: Any, *sizes: Any) -> bool:
    """It may add guards: the lengths of keys and values are often two symbols."""
    own = _shape(node)
    return len(own) == len(sizes) and all(
        guard_or_false(a == b) for a, b in zip(own, sizes, strict=True)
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


def _shares_one_mask(mask: Any) -> bool:
    return mask is None or all(statically_known_true(size == 1) for size in _shape(mask)[-3:-1])


class _Attention:
    """A call of SDPA. `keys` and `values` are from before any repeats, and have [b, h, n, d] or
    [b, h, 1, n, d]."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.query, self.keys, self.values = cast(list[Node], node.args[:3])
        self.options: dict[str, Any] = dict(
            zip(_OPTIONS, node.args[3:], strict=False), **node.kwargs
        )
        self.mask = self.options.get("attn_mask")
        # The nodes since the first of the keys and values, if they were repeated.
        self.repeats: list[Node] = []

    def is_plain(self) -> bool:
        ranks = {len(_shape(each)) for each in (self.query, self.keys, self.values)}
        return ranks == {4} and not (self.options.get("is_causal") or self.options.get("dropout_p"))

    def _is_one_token(self) -> bool:
        return statically_known_true(_shape(self.query)[2] == 1) and _shares_one_mask(self.mask)

    def look_behind_repeats(self) -> None:
        keys, values = map(_unrepeated, (self.keys, self.values))
        if not (keys and values and self._is_one_token()):
            return
        batch, heads, _, depth = _shape(self.keys)
        between = [each for each in self.node.graph.nodes if min(keys, values) < each < self.node]
        # A write would make a copy differ from its source.
        if (
            _has_shape(self.query, batch, heads, 1, depth)
            and _has_shape(values, *_shape(keys)[:3], *_shape(values)[3:])
            and all(each.target in _READS for each in between)
        ):
            self.keys, self.values, self.repeats = keys, values, between

    def is_ours(self, chip: str | None) -> bool:
        result, scale = _example(self.node), self.options.get("scale")
        operands = [_example(each) for each in (self.query, self.keys, self.values)]
        tensors = [result, *operands, *[_example(self.mask)] * (self.mask is not None)]
        if (
            any(type(each) is not FakeTensor for each in tensors)
            or result.requires_grad
            or isinstance(scale, Node)
            or {each.dtype for each in operands} != {result.dtype}
            or not (chip or result.is_cuda)
        ):
            return False
        (batch, heads, tokens, depth), (_, groups, *_, length, columns) = map(
            _shape, (self.query, self.values)
        )
        if (
            not _has_shape(self.keys, batch, *_shape(self.values)[1:-1], depth)
            or not _has_shape(self.values, batch, *_shape(self.values)[1:])
            or not isinstance(tokens, int)
            or not (self._is_one_token() or statically_known_true(heads == groups))
            or statically_known_true(length < _LEAST_KEYS)
        ):
            return False
        # A kernel has these built in, so other values are other graphs.
        rows = int(heads) // int(groups) * tokens
        return 0 < rows <= _MOST_QUERIES and _C.attends(
            chip or target_of(result.device),
            dtype_name(result.dtype),
            rows,
            int(depth),
            int(columns),
        )

    def replace(self, is_ours: bool) -> None:
        graph = self.node.graph
        proxy: Any = functools.partial(Proxy, tracer=GraphAppendingTracer(graph))
        with graph.inserting_before(self.node):
            (query, keys, values), options = cast(
                Any, map_arg(((self.query, self.keys, self.values), self.options), proxy)
            )
            if self.repeats:
                keys, values = keys.squeeze(2), values.squeeze(2)
            rows = query.unflatten(1, (keys.size(1), -1)).flatten(2, 3)
            if is_ours:
                scale = options.get("scale")
                scale = int(_shape(self.query)[3]) ** -0.5 if scale is None else float(scale)
                result = torch.ops.fly._attend(rows, keys, values, options.get("attn_mask"), scale)
            else:
                result = F.scaled_dot_product_attention(rows, keys, values, **options)
            grouped = result.unflatten(2, (-1, query.size(2))).flatten(1, 2).node
        grouped.meta = self.node.meta
        self.node.replace_all_uses_with(grouped)
        for each in (self.node, *reversed(self.repeats)):
            if not each.users:
                graph.erase_node(each)


def group_queries(module: GraphModule, has_kernel: bool, chip: str | None = None) -> None:
    """Rewrites a graph of Dynamo's. `chip` stands in for that of the tensors' device."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if len(node.args) < 3 or not (attention := _Attention(node)).is_plain():
            continue
        attention.look_behind_repeats()
        if (is_ours := has_kernel and attention.is_ours(chip)) or attention.repeats:
            attention.replace(is_ours)
            module.recompile()
