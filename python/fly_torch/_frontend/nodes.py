"""What kind of thing a node of an ATen graph is."""

import operator
import re

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.translate.expr import value_of

_PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_GENERATORS = frozenset(
    {"full", "scalar_tensor", "empty", "empty_strided", "empty_permuted", "iota", "lift_fresh_copy"}
)


def origin_of(node: Node) -> Node:
    """The op that computes a node: itself, or the one with several results that it picks from."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _op_name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if is_operator(node) else ""  # type: ignore[union-attr]


def is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Node) -> bool:
    origin = origin_of(node)
    return bool(getattr(origin.target, "is_view", False)) or _op_name(origin) == "_unsafe_view"


def is_generator(node: Node) -> bool:
    return _op_name(node) in _GENERATORS


def computes(node: Node) -> bool:
    """Whether an op does work on tensors. Writing a result back to an argument does not count."""
    return (
        is_operator(node)
        and not (is_view(node) or is_generator(node) or _op_name(node) == "copy_")
        and bool(tensors_of(node))
    )


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def is_plain_float(node: Node) -> bool:
    return all(tensor.dtype in _PLAIN_FLOATS for tensor in tensors_of(node))


def is_integer_op(node: Node) -> bool:
    """Whether an op reads integers, or gives nothing but integers and bools."""

    def is_integral(tensor: torch.Tensor) -> bool:
        return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)

    inputs = [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]
    return all(map(is_integral, tensors_of(node))) or any(
        is_integral(tensor) and tensor.dtype != torch.bool for tensor in inputs
    )


def source_line(node: Node) -> str:
    """Where the user wrote an op, as a traceback would say it."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")]
    if not frames:
        return "an unknown line"
    path, line, code = (own or frames)[-1]
    return f'File "{path}", line {line}: {code}'
