"""What a direct op comes to for some dtypes and sizes: bodies, and reshapes between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.bodies import Traced, trace_body
from fly_torch._frontend.direct_ops import Body, DirectOp
from fly_torch._frontend.nodes import tensors_of
from fly_torch._frontend.sizes import UnsupportedError, evaluate, expr_of, known_equal, to_formula
from fly_torch._frontend.translate.expr import is_tensor, value_of


@dataclass(frozen=True)
class View:
    """A reshape of the tensor `slot`, which may then be broadcast."""

    slot: int
    tensor: Tensor

    def distinct_shape(self) -> list[Any]:
        pairs = zip(self.tensor.shape, self.tensor.stride(), strict=True)
        return [1 if known_equal(stride, 0) else size for size, stride in pairs]


@dataclass(frozen=True)
class Step:
    traced: Traced
    inputs: list[View]


@dataclass(frozen=True)
class Opened:
    """The slots are the op's tensors, and then the results of each step."""

    steps: list[Step]
    results: list[View]


def tensor_arguments(node: Node) -> list[Node]:
    """In order, and as often as they are passed."""
    return [each for each in tree_leaves((node.args, node.kwargs)) if is_tensor(each)]


def signature_of(node: Node) -> Any:
    """Equal for two calls that open alike."""

    def describe(argument: Node) -> Any:
        value = value_of(argument)
        if isinstance(value, Tensor):
            return value.dtype, *map(expr_of, value.shape)
        return expr_of(value)

    # A body has symbols of its own, whose names may be the graph's too.
    mode = tensors_of(node)[0].fake_mode  # type: ignore[attr-defined]
    return node.target, mode, repr(map_arg((node.args, node.kwargs), describe))


def open_op(op: DirectOp, node: Node) -> Opened:
    """Raises UnsupportedError."""
    slots: list[Tensor] = []
    steps = []

    def add(dtype: torch.dtype, shape: Sequence[Any]) -> Tensor:
        slots.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return slots[-1]

    def example(argument: Node) -> Any:
        value = value_of(argument)
        return add(value.dtype, value.shape) if isinstance(value, Tensor) else value

    def view_of(tensor: Tensor) -> View:
        storages = [each.untyped_storage()._cdata for each in slots]
        return View(storages.index(tensor.untyped_storage()._cdata), tensor)

    def run(body: Body, tensors: Sequence[Tensor]) -> list[Tensor]:
        traced = trace_body(body, tensors)
        steps.append(Step(traced, [view_of(each) for each in tensors]))

        def own(size: Any) -> Any:
            if traced.rows is None:
                return size
            return evaluate(to_formula(expr_of(size), str), lambda _: tensors[0].shape[0])

        outputs = map(value_of, tree_leaves(traced.module.graph.output_node().args))
        return [add(each.dtype, [own(size) for size in each.shape]) for each in outputs]

    expected: list[Any] = tensors_of(node)
    try:
        with expected[0].fake_mode, enable_python_dispatcher():
            args, kwargs = map_arg((node.args, node.kwargs), example)
            results = op.compute(run, expected, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        raise UnsupportedError("its layout depends on data") from None
    pairs = zip(results, expected, strict=True)
    return Opened(steps, [View(view_of(result).slot, like) for result, like in pairs])


def scope_of(step: Step, outer: Any) -> dict[sympy.Symbol, sympy.Expr]:
    """What the symbols of a step's graph stand for, given those of the graph around it."""
    if step.traced.rows is None:
        return dict(outer)
    shape = step.inputs[0].tensor.shape
    return {step.traced.rows: expr_of(shape[0] if shape else 1).xreplace(outer)}
