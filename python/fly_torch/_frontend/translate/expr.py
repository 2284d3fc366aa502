"""The small vocabulary that ATen ops are spelled in (backend/Dialect/GraphTensorOps.td)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fly_torch._frontend.sizes import Size, UnsupportedError

# A node of the graph is a tensor, or an integer that is known only at run time.
Operand: TypeAlias = "Expr | Node | bool | int | float"
Tensor: TypeAlias = "Expr | Node"

REDUCTIONS = frozenset({"sum", "amin", "amax", "argmin", "argmax"})


@dataclass(frozen=True, eq=False)
class Expr:
    op: str
    dtype: torch.dtype
    shape: Sequence[Size]
    args: Sequence[Operand] = ()
    options: Sequence[int] = ()
    sizes: Sequence[Size] = ()
    data: bytes = b""

    def parts(self) -> Iterator["Expr"]:
        """Each once, however often it is used."""
        seen, waiting = set(), [self]
        while waiting:
            if (part := waiting.pop()) not in seen:
                seen.add(part)
                yield part
                waiting += [arg for arg in reversed(part.args) if isinstance(arg, Expr)]

    def nodes(self) -> list[Node]:
        """The graph's nodes that this reads."""
        found = (arg for part in self.parts() for arg in part.args if isinstance(arg, Node))
        return list(dict.fromkeys(found))


def value_of(source: Any) -> Any:
    """What tracing knows of a node: a fake tensor or a symbolic number."""
    return source.meta.get("val") if isinstance(source, Node) else source


def is_tensor(operand: object) -> bool:
    return isinstance(value_of(operand), Expr | torch.Tensor)


def shape_of(tensor: Tensor) -> list[Size]:
    return list(value_of(tensor).shape)


def dtype_of(tensor: Tensor) -> torch.dtype:
    dtype: torch.dtype = value_of(tensor).dtype
    return dtype


def normal_dim(tensor: Tensor, dim: int) -> int:
    return dim % max(len(shape_of(tensor)), 1)


def apply(op: str, like: Any, *args: Operand, options: Sequence[int] = ()) -> Expr:
    """An op whose result has the dtype and shape of `like`."""
    like = value_of(like)
    return Expr(op, like.dtype, like.shape, args, options)


def convert(operand: Operand, dtype: torch.dtype, shape: Sequence[Size] | None = None) -> Expr:
    """Converts, and broadcasts to `shape`."""
    return Expr("convert", dtype, value_of(operand).shape if shape is None else shape, [operand])


def reshape(tensor: Tensor, shape: Sequence[Size]) -> Expr:
    return Expr("reshape", dtype_of(tensor), shape, [tensor])


def narrow(tensor: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> Expr:
    shape = shape_of(tensor)
    shape[dim] = length
    return Expr("slice", dtype_of(tensor), shape, [tensor], [dim], [start, step])


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


# A rule takes the traced result and then the op's arguments, and spells the op. For an op with
# several results it takes and gives them all.
Rule: TypeAlias = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for ops by name: `add` for every overload, `view.dtype` for one."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
