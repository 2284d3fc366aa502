"""Picks the graph for a call of a direct op. Sizes are built in until one keeps changing, as the
length of a cache does. From then on it is a symbol, so that new lengths share their kernels."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_unflatten

from fly_torch._frontend.bodies import (
    PRODUCTS,
    Traced,
    new_size,
    symbolic_mode,
    trace_body,
    trace_with,
)
from fly_torch._frontend.direct_ops import Body
from fly_torch._frontend.fakes import Spec
from fly_torch._frontend.isolation import isolated
from fly_torch._frontend.sizes import example_of, expr_of

# How often the same sizes change before they become symbols.
_PATIENCE = 3
# A model has many shapes of weight, and a product is slow unless they are built in. Those sizes
# are round, as most lengths are not.
_PRODUCT_PATIENCE, _ROUND = 32, 8
# A format may need a trace for each value, and then symbols save nothing.
_MOST_ATTEMPTS = 8
_MOST_REMEMBERED = 256

# A call's integer settings, and then the sizes of its tensors but for the rows.
Numbers = tuple[int, ...]
Compile = Callable[[Traced], GraphModule]


@dataclass(frozen=True)
class _SymbolicGraph:
    module: GraphModule
    # For each of a call's numbers, a symbol or the one value that is served.
    sizes: list[sympy.Expr]
    guards: list[sympy.Expr]

    def serves(self, numbers: Numbers) -> bool:
        values = list(zip(self.sizes, map(sympy.Integer, numbers), strict=True))
        symbols = {size: value for size, value in values if size.is_Symbol}
        return all(
            value >= 2 if size.is_Symbol else value == size for size, value in values
        ) and all(guard.xreplace(symbols) == sympy.true for guard in self.guards)


class _Family:
    """The calls that differ only in their numbers."""

    def __init__(self) -> None:
        self.built_in: collections.deque[Numbers] = collections.deque(maxlen=_MOST_REMEMBERED)
        self.graphs: list[_SymbolicGraph] = []
        self.attempts = 0
        self.has_product = False

    def changing(self, numbers: Numbers) -> tuple[int, ...]:
        """The positions in which enough earlier calls differ from this one."""
        evidence: dict[tuple[int, ...], float] = collections.defaultdict(float)
        for earlier in self.built_in:
            positions = tuple(at for at, each in enumerate(earlier) if each != numbers[at])
            is_layer = self.has_product and any(earlier[at] % _ROUND == 0 for at in positions)
            evidence[positions] += _PATIENCE / _PRODUCT_PATIENCE if is_layer else 1
        for positions, amount in evidence.items():
            if amount >= _PATIENCE and all(numbers[at] >= 2 for at in positions):
                return positions
        return ()


@functools.lru_cache(1024)
def _family(*_key: Any) -> _Family:
    return _Family()


class _Call:
    def __init__(self, body: Body, tensors: Sequence[Tensor]) -> None:
        self._body = body
        self._settings, self._structure = tree_flatten(body.settings)
        self._specs = [
            Spec(each.dtype, each.shape[at < body.batched :]) for at, each in enumerate(tensors)
        ]
        self.integers = [each for each in self._settings if type(each) is int]
        self.numbers = (*self.integers, *(size for spec in self._specs for size in spec.shape))
        self.family = _family(
            body.function,
            repr(self._structure),
            *(int if type(each) is int else each for each in self._settings),
            *((dtype, len(shape)) for dtype, shape in self._specs),
        )

    def trace(self, changing: Sequence[int], compile_: Compile) -> _SymbolicGraph:
        environment = ShapeEnv()
        mode = symbolic_mode(environment)
        rows = new_size(mode)
        sizes = [new_size(mode, n) if at in changing else n for at, n in enumerate(self.numbers)]
        row_symbol, *symbols = map(expr_of, [rows, *sizes])
        rest = iter(sizes)
        settings = [next(rest) if type(each) is int else each for each in self._settings]
        specs = [
            Spec(dtype, (*[rows] * (at < self._body.batched), *(next(rest) for _ in shape)))
            for at, (dtype, shape) in enumerate(self._specs)
        ]
        body = replace(self._body, settings=tree_unflatten(settings, self._structure))
        module = compile_(Traced(trace_with(body, specs, mode)))
        assert row_symbol not in environment.replacements, "it must serve any number of rows"
        example = {row_symbol: sympy.Integer(example_of(rows))}
        guards = [each.expr.xreplace(example) for each in environment.guards]
        return _SymbolicGraph(module, symbols, guards)


def graph_for(
    body: Body, tensors: Sequence[Tensor], compile_: Compile
) -> tuple[GraphModule, list[int]]:
    """The compiled graph, and the settings that it takes after the tensors."""
    with isolated():
        call = _Call(body, tensors)
        family, numbers = call.family, call.numbers
        if numbers not in family.built_in:
            graph = next((each for each in family.graphs if each.serves(numbers)), None)
            if not graph and family.attempts < _MOST_ATTEMPTS and (at := family.changing(numbers)):
                family.attempts += 1
                # A user's format need not take symbolic sizes. A true fault is met again below.
                with contextlib.suppress(Exception):
                    family.graphs.append(graph := call.trace(at, compile_))
            if graph:
                pairs = zip(call.integers, graph.sizes, strict=False)
                return graph.module, [value for value, size in pairs if size.is_Symbol]
        traced = trace_body(body, tensors)
        if numbers not in family.built_in:
            family.built_in.append(numbers)
        family.has_product = any(node.target in PRODUCTS for node in traced.module.graph.nodes)
    return compile_(traced), []
