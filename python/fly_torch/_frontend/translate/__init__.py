"""Spells the nodes of an ATen graph in the graph dialect's tensor ops, or says why not."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fly_torch._frontend.sizes import UnsupportedError
from fly_torch._frontend.translate import (  # noqa: F401 (they add rules)
    movement,
    pointwise,
    products,
    reduction,
)
from fly_torch._frontend.translate.activations import find_activations
from fly_torch._frontend.translate.creation import Constants
from fly_torch._frontend.translate.expr import RULES, Expr, Rule, require, value_of

_DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32
    float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905
_DTYPES = {getattr(torch, name) for name in _DTYPE_NAMES}


def _rule_for(target: object) -> Rule:
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims", "fly"):
        for name in (target.__name__, target.overloadpacket.__name__):
            if name in RULES:
                return RULES[name]
    raise UnsupportedError("fly-torch has no kernel for this op")


def check_tensor(tensor: torch.Tensor) -> None:
    require(tensor.dtype in _DTYPES, f"{tensor.dtype} is not supported")
    require(
        tensor.device.type in ("cpu", "cuda"), f"{tensor.device.type} is not a supported device"
    )
    require(tensor.layout == torch.strided and not tensor.is_nested, "a tensor is not dense")
    require(not tensor.is_neg(), "a tensor is lazily negated")


def _check_operands(node: Node, expr: Expr) -> None:
    device = value_of(node).device
    for operand in expr.nodes():
        value = value_of(operand)
        if isinstance(value, torch.Tensor):
            check_tensor(value)
            on_host = value.ndim == 0 and value.device.type == "cpu"
            require(value.device == device or on_host, "its tensors are on different devices")
        else:
            require(isinstance(value, int | torch.SymInt), "it takes a run-time float or bool")
    for part in expr.parts():
        require(not any(isinstance(arg, complex) for arg in part.args), "it takes a complex number")


class Translator:
    def __init__(self, graph: Graph) -> None:
        self._constants = Constants(graph)
        # The steps have no translation: the activation that they lead to stands for them.
        self._results, self.steps = find_activations(graph)

    def _apply_rule(self, node: Node) -> Any:
        if node not in self._results:
            try:
                result = _rule_for(node.target)(value_of(node), *node.args, **node.kwargs)
            except GuardOnDataDependentSymNode:
                raise UnsupportedError("where it starts or ends depends on data") from None
            self._results[node] = result
        return self._results[node]

    def translate(self, node: Node) -> Expr:
        """For a call whose result is one tensor. Raises UnsupportedError."""
        check_tensor(value_of(node))
        # A table of Python floats can arrive as a `cat` of scalars.
        if node.target is torch.ops.aten.cat.default and (table := self._constants.fold(node)):
            return table
        try:
            if node.target is operator.getitem:
                expr: Expr = self._apply_rule(node.all_input_nodes[0])[node.args[1]]
            else:
                expr = self._apply_rule(node)
        except UnsupportedError:
            if folded := self._constants.fold(node):
                return folded
            raise
        _check_operands(node, expr)
        return expr
