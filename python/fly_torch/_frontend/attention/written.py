"""Finds attention that is written with `softmax`: `softmax(q @ k.mT * scale + mask) @ v`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fly_torch._frontend.attention.nodes import (
    KEEPS_VALUES,
    argument_of,
    example_of,
    has_shape,
    name_of,
    nothing_writes,
    shape_of,
)

_MULTIPLIES = {"mul": 1, "imul": 1, "truediv": -1, "itruediv": -1, "div": -1}


@dataclass
class Masking:
    """Adds `operand` to the scores; or puts `fill` where the operand is `fills_at`."""

    operand: Any
    # Of all that multiplies the scores later.
    factor: float
    fill: float | None = None
    fills_at: bool = True


@dataclass
class Written:
    query: Node
    transposed_keys: Node
    values: Node
    scale: float = 1.0
    # In the order in which they apply.
    maskings: list[Masking] = field(default_factory=list)
    sinks: Node | None = None
    # All but the last product, from the last to the first.
    nodes: list[Node] = field(default_factory=list)


def _number(value: Any) -> float | None:
    """One that follows from sizes is fixed, as the kernel fixes a head's size."""
    example = example_of(value)
    if isinstance(example, torch.SymFloat | torch.SymInt):
        symbols = example.node.expr.free_symbols
        return float(example) if all(each.is_integer for each in symbols) else None
    return float(example) if type(example) in (int, float) else None


def _is_last(node: Node, dim: Any) -> bool:
    return dim in (-1, len(shape_of(node)) - 1)


def _keeps_values(node: Node) -> bool:
    if name_of(node) not in KEEPS_VALUES or not node.args:
        return False
    if name_of(node) == "dropout":
        return not (argument_of(node, 1, "p", 0.5) and argument_of(node, 2, "training", True))
    result, operand = example_of(node), example_of(node.args[0])
    is_wide = result.is_floating_point() and result.itemsize > 1
    return bool(is_wide and result.device == operand.device)


def _is_product(node: Any) -> bool:
    return name_of(node) == "matmul" and [len(shape_of(each)) for each in node.args] == [4, 4]


class _Walk:
    """Goes from the weights back to the first product."""

    def __init__(self, last: Node) -> None:
        self.node: Any = last.args[0]
        self.found = Written(last, last, last.args[1])  # type: ignore[arg-type]

    def _step_to(self, operand: Any, *beside: Node) -> bool:
        self.found.nodes += [self.node, *beside]
        self.node = operand
        return True

    def skip_casts(self) -> None:
        while _keeps_values(self.node):
            self._step_to(self.node.args[0])

    def drops_last(self) -> bool:
        if name_of(self.node) != "getitem":
            return False
        last, whole = slice(None, -1), slice(None)
        return self.node.args[1] in ((..., last), (whole, whole, whole, last)) and self._step_to(
            self.node.args[0]
        )

    def passes_softmax(self) -> bool:
        node = self.node
        if name_of(node) != "softmax" or not _is_last(node, argument_of(node, 1, "dim")):
            return False
        return bool(node.args) and self._step_to(node.args[0])

    def skip_shift(self) -> None:
        """A softmax is the same without its largest score taken off."""
        if name_of(self.node) != "sub" or len(self.node.args) != 2 or self.node.kwargs:
            return
        scores, top = self.node.args
        is_values = name_of(top) in ("getitem", "getattr") and top.args[1] in (0, "values")
        search = top.args[0] if is_values else top
        if (
            name_of(search) == ("max" if is_values else "amax")
            and search.args[:1] == (scores,)
            and _is_last(scores, argument_of(search, 1, "dim"))
            and argument_of(search, 2, "keepdim")
        ):
            # Dynamo takes a pair apart whether both halves are used or not.
            self._step_to(scores, *(search.users if is_values else ()), search)

    def passes_sinks(self) -> bool:
        node = self.node
        if name_of(node) != "cat" or not _is_last(node, argument_of(node, 1, "dim")):
            return False
        pieces = argument_of(node, 0, "tensors")
        if len(pieces) != 2 or not has_shape(pieces[1], *shape_of(node)[:-1], 1):
            return False
        self.found.sinks = pieces[1]
        return self._step_to(pieces[0])

    def _masks(self, scores: Any, masking: Masking) -> bool:
        self.found.maskings.insert(0, masking)
        return self._step_to(scores)

    def passes_arithmetic(self) -> bool:
        node, name, found = self.node, name_of(self.node), self.found
        if not name or node.kwargs:
            return False
        if name in _MULTIPLIES and len(node.args) == 2:
            left, right = (
                node.args[::-1] if name == "mul" and not shape_of(node.args[0]) else node.args
            )
            if not (number := _number(right)):
                return False
            found.scale *= number ** _MULTIPLIES[name]
            return self._step_to(left)
        if name in ("add", "iadd") and all(isinstance(example_of(it), Tensor) for it in node.args):
            scores, mask = node.args if _leads_to_product(node.args[0]) else node.args[::-1]
            return self._masks(scores, Masking(mask, found.scale))
        if name in ("masked_fill", "masked_fill_") and (fill := _number(node.args[2])) is not None:
            return self._masks(node.args[0], Masking(node.args[1], found.scale, fill))
        if name == "where" and node.op == "call_function" and len(node.args) == 3:
            condition, *choices = node.args
            for fills_at, (fill, scores) in zip(
                (True, False), (choices, choices[::-1]), strict=True
            ):
                if (fill := _number(fill)) is not None:
                    return self._masks(scores, Masking(condition, found.scale, fill, fills_at))
        return False


def _leads_to_product(node: Any, steps: int = 8) -> bool:
    if not isinstance(node, Node) or steps == 0 or len(shape_of(node)) != 4:
        return False
    return _is_product(node) or any(_leads_to_product(it, steps - 1) for it in node.all_input_nodes)


def written_attention(last: Node) -> Written | None:
    """Of which the node is the last product, if nothing else reads the steps."""
    if not _is_product(last):
        return None
    walk = _Walk(last)
    walk.skip_casts()
    has_sinks = walk.drops_last()
    walk.skip_casts()
    if not walk.passes_softmax():
        return None
    walk.skip_casts()
    walk.skip_shift()
    if has_sinks and not walk.passes_sinks():
        return None
    walk.skip_casts()
    while walk.passes_arithmetic():
        walk.skip_casts()
    first, found = walk.node, walk.found
    if not _is_product(first):
        return None
    found.query, found.transposed_keys = first.args
    found.nodes.append(first)
    inside = {last, *found.nodes}
    is_enclosed = all(inside.issuperset(each.users) for each in found.nodes)
    return found if is_enclosed and nothing_writes(first, last, found.nodes) else None
