"""Tensors that are made from no other tensor."""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from fly_torch._frontend.translate.expr import Expr, Operand, apply, convert, rule, value_of

_MAX_CONSTANT_ELEMENTS = 4096


@rule("full")
def _full(out: torch.Tensor, _shape: object, value: Operand, **_: object) -> Expr:
    return convert(value, out.dtype, out.shape)


@rule("scalar_tensor")
def _scalar(out: torch.Tensor, value: Operand, **_: object) -> Expr:
    return convert(value, out.dtype, ())


@rule("empty", "empty_strided", "empty_permuted")
def _empty(out: torch.Tensor, *_: object, **__: object) -> Expr:
    return apply("empty", out)


@rule("iota")
def _iota(
    out: torch.Tensor, _length: object, *, start: Operand, step: Operand, **_: object
) -> Expr:
    return apply("add", out, apply("mul", out, apply("iota", out), step), start)


class Constants:
    """Works out small tensors that depend on no input, by running their ops eagerly."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._module = graph.owning_module
        self._known: set[Node] = set()
        self._values: dict[Node, Any] = {}
        for node in graph.nodes:
            if self._is_constant(node):
                self._known.add(node)

    def _is_constant(self, node: Node) -> bool:
        value, target = value_of(node), node.target
        if not isinstance(value, torch.Tensor) or not isinstance(target, torch._ops.OpOverload):
            return False
        if not isinstance(value.numel(), int) or value.numel() > _MAX_CONSTANT_ELEMENTS:
            return False
        # Only what `torch.tensor` made is sure not to change between calls.
        if target is torch.ops.aten.lift_fresh_copy.default:
            return node.all_input_nodes[0].op == "get_attr"
        return (
            target.namespace in ("aten", "prims")
            and torch.Tag.nondeterministic_seeded not in target.tags
            and not target._schema.is_mutable
            and not target.__name__.startswith(("empty", "inductor_"))
            and self._known.issuperset(node.all_input_nodes)
        )

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        if node not in self._values:
            args, kwargs = map_arg((node.args, node.kwargs), self._evaluate)
            self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[node]

    def fold(self, node: Node) -> Expr | None:
        if node not in self._known:
            return None
        with unset_fake_temporarily(), _disable_current_modes():
            value = self._evaluate(node)
            flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value).flatten()
            data = bytes(flat.view(torch.uint8).tolist()) if flat.numel() else b""
        return Expr("constant", value.dtype, tuple(value.shape), data=data)
