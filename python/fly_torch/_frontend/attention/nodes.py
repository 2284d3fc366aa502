"""Questions about the nodes of a graph of Dynamo's."""

import builtins
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

_HOMES = (builtins, torch, torch.nn.functional, torch._C._nn, operator, torch.ops.aten)
_IN_PLACE = {"setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "ixor"}
_IN_PLACE |= {"ifloordiv", "imod", "ilshift", "irshift", "imatmul"}
# These may give their operand itself.
KEEPS_VALUES = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "dropout"}


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def shape_of(node: Any) -> tuple[Any, ...]:
    example = example_of(node)
    return tuple(example.shape) if isinstance(example, Tensor) else ()


def has_shape(node: Any, *sizes: Any) -> bool:
    """It may add guards: the lengths of keys and values are often two symbols."""
    own = shape_of(node)
    return len(own) == len(sizes) and all(
        guard_or_false(a == b) for a, b in zip(own, sizes, strict=True)
    )


def name_of(node: Any) -> str:
    """Of a method, or of a function of torch's or Python's own. Otherwise it is empty."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    name = getattr(node.target, "__name__", "")
    is_known = any(getattr(home, name, None) is node.target for home in _HOMES)
    return name if is_known else ""


def argument_of(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def may_write(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return False
    name = name_of(node)
    if not name or name in _IN_PLACE or name.endswith("_") != (name in ("and_", "or_")):
        return True
    result = example_of(node)
    is_operand = any(result is example_of(each) for each in node.all_input_nodes)
    return isinstance(result, Tensor) and is_operand and name not in KEEPS_VALUES


def nothing_writes(first: Node, last: Node, but: list[Node]) -> bool:
    """Between the two."""
    between = (each for each in last.graph.nodes if first < each < last and each not in but)
    return not any(map(may_write, between))
