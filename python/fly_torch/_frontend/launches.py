"""Example calls that stand for all that an exported program can make of a kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fly_torch import _C

# Every one of a size's first values is tried, since it may leave some other size at 0 or 1.
_FIRST_VALUES = 130
# Past them, two values of each class of batch show whether a kernel serves both.
_LATER_VALUES = [(1 << power) - less for power in range(1, 32) for less in (0, 1)]
_MOST_ELEMENTS = 2**40

Formulas = tuple[sympy.Expr, ...]


@dataclass(frozen=True)
class _Tensor:
    dtype: torch.dtype
    sizes: Formulas
    strides: Formulas
    offset: sympy.Expr


@dataclass(frozen=True)
class Arguments:
    """A call's tensors and sizes, as formulas of the program's dynamic sizes."""

    tensors: tuple[_Tensor, ...]
    sizes: Formulas
    ranges: tuple[tuple[sympy.Symbol, range], ...]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> "Arguments":
        ranges = {}

        def formula(value: Any) -> sympy.Expr:
            if not isinstance(value, torch.SymInt):
                return sympy.Integer(value)
            node: Any = value.node
            for symbol in node.expr.free_symbols:
                bounds = node.shape_env.bound_sympy(symbol)
                # A size is traced as if it were at least 2, but may then be 1 or 0.
                least = int(bounds.lower) if bounds.lower > 2 else 0
                ranges[symbol] = range(least, max(least, int(min(bounds.upper, 2**31))) + 1)
            return node.expr

        def formulas(values: Sequence[Any]) -> Formulas:
            return tuple(map(formula, values))

        described = tuple(
            _Tensor(x.dtype, formulas(x.shape), formulas(x.stride()), formula(x.storage_offset()))
            for x in tensors
        )
        return Arguments(described, formulas(sizes), tuple(ranges.items()))

    def examples(self) -> list[_C.Example]:
        """The smallest first, since a call takes the first plan that serves it."""
        found = map(self._example, sorted(set(self._points()), key=lambda p: (math.prod(p), p)))
        return [example for example in found if example is not None]

    def _points(self) -> Iterator[tuple[int, ...]]:
        """Each size goes through its range, while each other is 1, small, or at its most."""
        ranges = [values for _, values in self.ranges]
        rests = [{max(each[0], min(size, each[-1])) for size in (1, 2, 2**31)} for each in ranges]
        yield from itertools.product(*rests)
        for position, values in enumerate(ranges):
            sweep = [*values[:_FIRST_VALUES], *values[-2:], *filter(values.count, _LATER_VALUES)]
            yield from itertools.product(*rests[:position], sweep, *rests[position + 1 :])

    def _example(self, point: tuple[int, ...]) -> _C.Example | None:
        """None if there can be no such call."""
        known = {
            symbol: sympy.Integer(value)
            for (symbol, _), value in zip(self.ranges, point, strict=True)
        }

        def at(formulas: Formulas) -> list[int]:
            return [int(each.xreplace(known)) for each in formulas]

        layouts = []
        try:
            for tensor in self.tensors:
                sizes = at(tensor.sizes)
                if not all(0 <= each <= _MOST_ELEMENTS for each in (*sizes, math.prod(sizes))):
                    return None
                address = at((tensor.offset,))[0] * tensor.dtype.itemsize
                dtype = str(tensor.dtype).removeprefix("torch.")
                layouts.append(_C.Layout(address, dtype, sizes, at(tensor.strides)))
            return _C.Example(layouts, at(self.sizes))
        except ZeroDivisionError:
            return None
