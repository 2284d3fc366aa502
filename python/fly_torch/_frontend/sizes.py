"""Symbolic sizes, as formulas of integer arithmetic."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size: TypeAlias = int | torch.SymInt
# An integer, ("s", symbol) or (operator, left, right).
Formula: TypeAlias = Any
# Where a size symbol's value is found: a node that is that integer, or a tensor's dimension.
SymbolSource: TypeAlias = tuple[Node, int | None]

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_SYMPY_FUNCTIONS = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
}


class UnsupportedError(Exception):
    """An op stays with Inductor, for the reason given."""


def expr_of(size: Size) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def find_symbols(graph: Graph) -> dict[sympy.Symbol, SymbolSource]:
    sources: dict[sympy.Symbol, SymbolSource] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        is_dense = isinstance(value, torch.Tensor) and not value.is_nested
        for dim, size in enumerate(value.shape) if is_dense else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources.setdefault(size.node.expr, (node, dim))
    return sources


def to_formula(size: sympy.Expr, name_of: Callable[[sympy.Symbol], Any]) -> Formula:
    def convert(expr: sympy.Expr) -> Formula:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return "s", name_of(expr)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            name, operands = "*", [expr.base] * int(expr.exp)
        elif type(expr).__name__ in _SYMPY_FUNCTIONS:
            name, operands = _SYMPY_FUNCTIONS[type(expr).__name__], expr.args
        else:
            raise UnsupportedError(f"the size {size} is not integer arithmetic")
        return functools.reduce(lambda left, right: (name, left, right), map(convert, operands))

    return convert(size)


def evaluate(
    formula: Formula,
    value_of_symbol: Callable[[Any], Any],
    combine: Callable[..., Any] = lambda function, left, right: function(left, right),
) -> Any:
    if isinstance(formula, int):
        return formula
    if formula[0] == "s":
        return value_of_symbol(formula[1])
    return combine(
        _OPERATORS[formula[0]], *(evaluate(part, value_of_symbol, combine) for part in formula[1:])
    )


def known_equal(left: Size, right: Size) -> bool:
    """Whether two sizes are always equal. Unlike `==`, this adds no guard."""
    return statically_known_true(left == right)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(known_equal, left, right))


def example_of(size: Size) -> int:
    """The value that a size had when traced, or some value if it depends on data."""
    hint = size if isinstance(size, int) else size.node.hint
    return 64 if hint is None else int(hint)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    strides = [example_of(stride) for stride in tensor.stride()]
    # A dimension of size 1 may have any stride, so it keeps its place.
    places = [dim for dim, size in enumerate(tensor.shape) if not known_equal(size, 1)]
    by_stride = iter(sorted(places, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in places else dim for dim in range(tensor.ndim)]


def dense_strides(shape: Sequence[Size], order: Sequence[int]) -> list[Size]:
    strides: list[Size] = [1] * len(shape)
    stride: Size = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * (shape[dim] if not known_equal(shape[dim], 0) else 1)
    return strides


def is_dense(tensor: torch.Tensor) -> bool:
    expected = dense_strides(tensor.shape, memory_order(tensor))
    return all(
        known_equal(size, 1) or known_equal(stride, wanted)
        for size, stride, wanted in zip(tensor.shape, tensor.stride(), expected, strict=True)
    )
