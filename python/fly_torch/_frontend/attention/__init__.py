"""Attention of a few queries. Heads that share their keys and values are as many rows of queries,
so those need no copies. The rows then take our own kernel."""

import functools
import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from fly_torch import _C
from fly_torch._frontend.attention import op  # noqa: F401 (it defines the op)
from fly_torch._frontend.attention.nodes import (
    argument_of,
    example_of,
    has_shape,
    name_of,
    nothing_writes,
    shape_of,
)
from fly_torch._frontend.attention.written import Written, written_attention
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.syntax import dtype_name

# With fewer keys most of a block would idle. No matrix instruction takes more queries.
_LEAST_KEYS, _MOST_QUERIES = 64, 16
_OPTIONS = ("attn_mask", "dropout_p", "is_causal")
_LAST_TWO = ({2, 3}, {-2, -1}, {2, -1}, {-2, 3})


def _behind(node: Any, method: str) -> Any:
    return node.args[0] if name_of(node) == method and node.args else None


def _unrepeated(node: Any) -> Node | None:
    """`x` if the node is `x.expand(b, h, r, n, d).reshape(b, h * r, n, d)`, or has each head of `x`
    several times in a row."""
    if (source := _behind(node, "repeat_interleave")) is not None:
        count, dim = argument_of(node, 1, "repeats"), argument_of(node, 2, "dim")
        return cast(Node, source) if isinstance(count, int) and dim in (1, -3) else None
    expanded = _behind(node, "reshape")
    source = _behind(expanded, "expand")
    if source is None or len(shape_of(expanded)) != 5:
        return None
    batch, heads, repeats, *rest = shape_of(expanded)
    fits = has_shape(source, batch, heads, 1, *rest)
    return source if fits and has_shape(node, batch, heads * repeats, *rest) else None


def _untransposed(node: Node) -> Node | None:
    swaps = name_of(node) == "transpose" and set(node.args[1:]) in _LAST_TWO
    is_attribute = name_of(node) == "mT" or (name_of(node), *node.args[1:]) == ("getattr", "mT")
    return cast(Node, node.args[0]) if swaps or is_attribute else None


class _Attention:
    """The node that gives the result. `keys` and `values` are from before any repeats, and have
    [b, h, n, d] or [b, h, 1, n, d]."""

    def __init__(self, node: Node, query: Node, keys: Node, values: Node) -> None:
        self.node, self.query, self.keys, self.values = node, query, keys, values
        self._repeats: list[Node] = []
        self._proxy: Any = functools.partial(Proxy, tracer=GraphAppendingTracer(node.graph))

    def look_behind_repeats(self, steps: list[Node]) -> bool:
        """`steps` are the attention's own."""
        keys, values = map(_unrepeated, (self.keys, self.values))
        if not (keys and values and has_shape(values, *shape_of(keys)[:-1], shape_of(values)[-1])):
            return False
        batch, heads, _, depth = shape_of(self.keys)
        first = min(keys, values)
        # A write would make a copy differ from its source.
        if not has_shape(
            self.query, batch, heads, shape_of(self.query)[2], depth
        ) or not nothing_writes(first, self.node, steps):
            return False
        self._repeats = [
            it for it in self.node.graph.nodes if first < it < self.node and it not in steps
        ]
        self.keys, self.values = keys, values
        return True

    def is_ours(self, chip: str | None, others: list[Any]) -> bool:
        """`others` are its masks and the like."""
        result = example_of(self.node)
        operands = [example_of(each) for each in (self.query, self.keys, self.values)]
        tensors = [result, *operands, *(example_of(each) for each in others if each is not None)]
        if (
            any(type(each) is not FakeTensor or each.device != result.device for each in tensors)
            or result.requires_grad
            or {each.dtype for each in operands} != {result.dtype}
            or result.dtype not in (torch.bfloat16, torch.float16, torch.float32)
            or result.device.type not in ("cpu", "cuda")
        ):
            return False
        (batch, heads, tokens, depth), (_, groups, *_, length, columns) = map(
            shape_of, (self.query, self.values)
        )
        if (
            not has_shape(self.keys, batch, *shape_of(self.values)[1:-1], depth)
            or not has_shape(self.values, batch, *shape_of(self.values)[1:])
            or not has_shape(self.node, batch, heads, tokens, columns)
            or not isinstance(tokens, int)
            or statically_known_true(length < _LEAST_KEYS)
        ):
            return False
        # A kernel has these built in, so other values are other graphs.
        rows = int(heads) // int(groups) * tokens
        # With more in float32, torch's own products are faster.
        most = _MOST_QUERIES // 2 if result.dtype == torch.float32 else _MOST_QUERIES
        return 0 < rows <= most and _C.attends(
            chip or target_of(result.device),
            dtype_name(result.dtype),
            rows,
            int(depth),
            int(columns),
        )

    def proxies(self, nodes: Any) -> Any:
        return map_arg(nodes, self._proxy)

    def count_to(self, size: Any) -> Any:
        options = {"device": example_of(self.node).device}
        return self._proxy(self.node.graph.call_function(torch.arange, (size.node,), options))

    def operands(self) -> tuple[Any, Any, Any]:
        """The rows, and the keys and values of their groups."""
        keys, values = (
            self._proxy(each).squeeze(2) if len(shape_of(each)) == 5 else self._proxy(each)
            for each in (self.keys, self.values)
        )
        return self.as_rows(self._proxy(self.query)), keys, values

    def as_rows(self, tensor: Any) -> Any:
        """Of what has, or broadcasts to, the queries' first three dimensions."""
        if tensor is None:
            return None
        query = self._proxy(self.query)
        whole = tensor.expand(query.size(0), query.size(1), query.size(2), -1)
        return whole.unflatten(1, (self._proxy(self.keys).size(1), -1)).flatten(2, 3)

    def replace(self, rows: Any, steps: list[Node]) -> None:
        result = rows.unflatten(2, (-1, self._proxy(self.query).size(2))).flatten(1, 2).node
        result.meta = self.node.meta
        self.node.replace_all_uses_with(result)
        for each in sorted({self.node, *steps, *self._repeats}, reverse=True):
            if not each.users:
                self.node.graph.erase_node(each)


def _rewrite_call(node: Node, has_kernel: bool, chip: str | None) -> bool:
    """Of a call of SDPA."""
    options: dict[str, Any] = dict(zip(_OPTIONS, node.args[3:], strict=False), **node.kwargs)
    if [len(shape_of(each)) for each in node.args[:3]] != [4] * 3 or options.get("dropout_p"):
        return False
    attention = _Attention(node, *cast(list[Node], node.args[:3]))
    mask, scale, is_causal = map(options.get, ("attn_mask", "scale", "is_causal"))
    was_repeated = attention.look_behind_repeats([])
    is_fixed = not isinstance(scale, Node) and not isinstance(is_causal, Node)
    if has_kernel and is_fixed and not (is_causal and mask) and attention.is_ours(chip, [mask]):
        rows, keys, values = attention.operands()
        mask = attention.proxies(mask)
        if is_causal:
            counts = attention.proxies(attention.query).size(2), keys.size(2)
            own, others = (attention.count_to(each) for each in counts)
            mask = others <= own[:, None]
        scale = int(shape_of(attention.query)[3]) ** -0.5 if scale is None else float(scale)
        mask = attention.as_rows(mask)
        attention.replace(torch.ops.fly._attend(rows, keys, values, mask, None, None, scale), [])
        return True
    sizes = [shape_of(attention.query)[2], *shape_of(mask)[-3:-1]]
    if not was_repeated or is_causal or not all(statically_known_true(it == 1) for it in sizes):
        return False
    rows = F.scaled_dot_product_attention(*attention.operands(), **attention.proxies(options))
    attention.replace(rows, [])
    return True


def _masks_of(written: Written, attention: _Attention) -> tuple[Any, Any]:
    """The `mask` and the `keeps` of our op."""
    mask = keeps = None
    for each in written.maskings:
        operand = attention.proxies(each.operand)
        if each.fill is None:
            term = operand.float() * each.factor
            mask = term if mask is None else mask + term
            continue
        stays = ~operand if each.fills_at else operand
        keeps = stays if keeps is None else keeps & stays
        mask = torch.where(stays, 0.0 if mask is None else mask, each.fill * each.factor)
    return attention.as_rows(mask), attention.as_rows(keeps)


def _rewrite_written(node: Node, chip: str | None) -> bool:
    written = written_attention(node)
    keys = written and _untransposed(written.transposed_keys)
    if not written or not keys:
        return False
    attention = _Attention(node, written.query, keys, written.values)
    steps = [*written.nodes, written.transposed_keys]
    attention.look_behind_repeats(steps)
    if not attention.is_ours(chip, [written.sinks, *(it.operand for it in written.maskings)]):
        return False
    rows, keys, values = attention.operands()
    sinks = attention.as_rows(attention.proxies(written.sinks))
    if sinks is None:
        sinks = torch.full_like(rows[..., :1], -math.inf)
    masks = _masks_of(written, attention)
    result = torch.ops.fly._attend(rows, keys, values, *masks, sinks[..., 0], written.scale)
    attention.replace(result, steps)
    return True


def group_queries(module: GraphModule, has_kernel: bool, chip: str | None = None) -> None:
    """Rewrites a graph of Dynamo's. `chip` stands in for that of the tensors' device."""
    for node in list(module.graph.nodes):
        if node.target is not F.scaled_dot_product_attention and name_of(node) != "matmul":
            continue
        with module.graph.inserting_before(node):
            if node.target is F.scaled_dot_product_attention:
                is_changed = _rewrite_call(node, has_kernel, chip)
            else:
                is_changed = has_kernel and _rewrite_written(node, chip)
        if is_changed:
            module.recompile()
