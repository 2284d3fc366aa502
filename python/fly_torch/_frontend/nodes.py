"""What kind of thing a node of an ATen graph is."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.translate.expr import value_of

NO_PHASE = (None, None, False)
_LIBRARIES = (f"{torch.__path__[0]}/", f"{Path(__file__).parents[1]}/")
_GENERATORS = frozenset(
    {"full", "scalar_tensor", "empty", "empty_strided", "empty_permuted", "iota", "lift_fresh_copy"}
)


def origin_of(node: Node) -> Node:
    """The op that computes a node: itself, or the one with several results that it picks from."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def op_name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if is_operator(node) else ""  # type: ignore[union-attr]


def is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Node) -> bool:
    origin = origin_of(node)
    return bool(getattr(origin.target, "is_view", False)) or op_name(origin) == "_unsafe_view"


def is_generator(node: Node) -> bool:
    return op_name(node) in _GENERATORS


def computes(node: Node) -> bool:
    """Whether an op does work on tensors. Writing a result back to an argument does not count."""
    return (
        is_operator(node)
        and not (is_view(node) or is_generator(node) or op_name(node) == "copy_")
        and bool(tensors_of(node))
    )


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def is_input(node: Node) -> bool:
    """An argument of the graph, or a weight of the module that it was exported with."""
    is_table = any(op_name(user) == "lift_fresh_copy" for user in node.users)
    return node.op == "placeholder" or (node.op == "get_attr" and not is_table)


def is_gradient(node: Node) -> bool:
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def is_fusible(node: Node) -> bool:
    """Whether Inductor would do the work before an op in the op's own kernel."""
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or torch.Tag.reduction in tags


def phase_of(node: Node) -> tuple[Any, ...]:
    """Nodes that differ in this may run at different times: a checkpoint repeats some of them."""
    in_backward = node.meta.get("partitioner_tag") == "must_be_in_backward"
    return node.meta.get("recompute"), node.meta.get("ac_graph_id"), in_backward


def is_integer_op(node: Node) -> bool:
    """Whether an op reads integers, or gives nothing but integers and bools."""

    def is_integral(tensor: torch.Tensor) -> bool:
        return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)

    inputs = [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]
    return all(map(is_integral, tensors_of(node))) or any(
        is_integral(tensor) and tensor.dtype != torch.bool for tensor in inputs
    )


def users_frame(node: Node) -> tuple[str, str, str] | None:
    """The path, the line and the code where the user wrote an op."""
    frames: list[tuple[str, str, str]] = re.findall(
        r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.stack_trace or ""
    )
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return (own or frames)[-1] if frames else None


def source_line(node: Node) -> str:
    """As a traceback would say it."""
    frame = users_frame(node)
    return 'File "{}", line {}: {}'.format(*frame) if frame else "an unknown line"
