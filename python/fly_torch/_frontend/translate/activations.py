"""Finds the activations that PyTorch has decomposed. Step by step, their errors would add up."""

from typing import Any

import torch
from torch.fx import Graph, Node

from fly_torch._frontend.translate.expr import apply, dtype_of

# A form is the activation's input, any number, or an op's name and the forms of its arguments.
_X, _NUMBER = "x", "number"
_HALF = ("mul", _X, _NUMBER)
_CUBIC = ("add", _X, ("mul", ("mul", ("mul", _X, _X), _X), _NUMBER))
_FORMS: dict[str, list[tuple[str, Any]]] = {
    "aten.silu.default": [
        ("silu", ("div", _X, ("add", ("exp", ("neg", _X)), _NUMBER))),
        ("silu", ("mul", _X, ("sigmoid", _X))),
    ],
    "aten.gelu.default": [
        ("gelu", ("mul", _HALF, ("add", ("erf", ("mul", _X, _NUMBER)), _NUMBER))),
        ("gelu_tanh", ("mul", _HALF, ("add", ("tanh", ("mul", _CUBIC, _NUMBER)), _NUMBER))),
    ],
}
_CAST = "convert_element_type"


def _source_of(node: Node) -> str:
    """The op that the user called. By name, as torch 2.11 gives each node a copy of it."""
    return str(node.meta.get("original_aten"))


def _with_casts(form: Any) -> Any:
    """The form for a 16-bit input."""

    def widened(part: Any) -> Any:
        if isinstance(part, tuple):
            return part[0], *map(widened, part[1:])
        return (_CAST, _X) if part == _X else part

    return _CAST, widened(form)


def _match(last: Node, form: Any) -> tuple[Node, set[Node]] | None:
    """The input, and the nodes between it and the last."""
    inputs: set[Node] = set()
    steps: set[Node] = set()

    def fits(value: Any, part: Any) -> bool:
        if part == _NUMBER or not isinstance(value, Node):
            return part == _NUMBER and isinstance(value, int | float)
        if part == _X:
            inputs.add(value)
            return True
        steps.add(value)
        return (
            _source_of(value) == _source_of(last)
            and isinstance(value.target, torch._ops.OpOverload)
            and value.target.overloadpacket.__name__ == part[0]
            and all(map(fits, value.args, part[1:]))
        )

    if not fits(last, form) or len(inputs) != 1:
        return None
    inner = steps - {last}
    is_enclosed = all(user in steps for step in inner for user in step.users)
    return (*inputs, inner) if is_enclosed and dtype_of(*inputs) == dtype_of(last) else None  # type: ignore[return-value]


def find_activations(graph: Graph) -> tuple[dict[Node, Any], set[Node]]:
    """What the last node of each activation computes, and all their other nodes."""
    found: dict[Node, Any] = {}
    steps: set[Node] = set()
    for node in reversed(graph.nodes):
        for function, form in _FORMS.get(_source_of(node), ()):
            if node not in steps and (
                match := _match(node, form) or _match(node, _with_casts(form))
            ):
                found[node] = apply(function, node, match[0])
                steps |= match[1]
    return found, steps
