"""The text of the graph dialect (backend/Dialect/Graph.td)."""

import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from fly_torch._frontend import nodes
from fly_torch._frontend.sizes import (
    Formula,
    Size,
    SymbolSource,
    evaluate,
    example_of,
    expr_of,
    is_dense,
    memory_order,
    to_formula,
)
from fly_torch._frontend.translate.expr import REDUCTIONS, Expr, require, value_of

# What the symbols of a traced body stand for.
Scope = Mapping[sympy.Symbol, sympy.Expr]

_AFFINE = {"+": "+", "*": "*", "//": "floordiv", "%": "mod"}
# What follows an op's name. Any other op is a function of `elementwise`.
_FORMS = {
    **dict.fromkeys(("empty", "iota", "reshape", "repeat", "bitcast", "convert"), "{args}"),
    **dict.fromkeys(("permute", "flip"), "{args} {options}"),
    **dict.fromkeys(("cat", "gather"), "{args} dim {options[0]}"),
    **dict.fromkeys(
        ("slice", "set_slice"), "{args} from {sizes[0]} by {sizes[1]} dim {options[0]}"
    ),
    "unfold": "{args} by {sizes[0]} dim {options[0]}",
    "constant": '"{data}"',
}


class Value(NamedTuple):
    name: str
    type: str


def quoted(text: str) -> str:
    escaped = re.sub(rb"[^ !#-\[\]-~]", lambda byte: b"\\%02X" % byte[0][0], os.fsencode(text))
    return f'"{escaped.decode()}"'


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def attributes(**given: object) -> str:
    """True is a flag. What is false, zero or empty is left out."""
    entries = [key if each is True else f"{key} = {each}" for key, each in given.items() if each]
    return f" {{{', '.join(entries)}}}" if entries else ""


def number(value: bool | int | float) -> tuple[str, str]:
    """The op, and its type."""
    if isinstance(value, bool):
        return f"number {str(value).lower()}", "i1"
    if isinstance(value, float):
        return f"number 0x{struct.pack('>d', value).hex()} : f64", "f64"
    if not -(2**63) <= value < 2**64:
        raise OverflowError(f"{value} does not fit 64 bits")
    kind = "ui64" if value >= 2**63 else "i64"
    return f"number {value} : {kind}", kind


class Syntax:
    """The size symbols of one module, and short names for what its functions repeat."""

    def __init__(self, sources: Mapping[sympy.Symbol, SymbolSource]) -> None:
        self._sources = sources
        # A size that is no affine formula, such as a minimum, is a symbol of its own.
        self.symbols: dict[Formula, int] = {}
        self._aliases: dict[str, str] = {}
        self._known: dict[Any, str] = {}

    def aliases(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._aliases.items()]

    def examples(self) -> str:
        traced = {
            symbol: example_of(value_of(node) if dim is None else value_of(node).shape[dim])
            for symbol, (node, dim) in self._sources.items()
        }
        values = [evaluate(formula, traced.get) for formula in self.symbols]
        return f"array<i64: {', '.join(map(str, values))}>" if values else "array<i64>"

    def _alias(self, key: Any, prefix: str, write: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = self._aliases.setdefault(write(), f"{prefix}{len(self._aliases)}")
        return self._known[key]

    def _affine(self, formula: Formula) -> str:
        if isinstance(formula, int):
            return str(formula)
        if formula[0] in ("+", "*") or (formula[0] in _AFFINE and _is_positive(formula[2])):
            return f"({self._affine(formula[1])} {_AFFINE[formula[0]]} {self._affine(formula[2])})"
        return f"s{self.symbols.setdefault(formula, len(self.symbols))}"

    def size(self, size: Size, scope: Scope) -> str:
        def known(symbol: sympy.Symbol) -> sympy.Symbol:
            require(symbol in self._sources, f"the graph does not say what the size {symbol} is")
            return symbol

        if isinstance(size, int):
            return str(size)
        return self._affine(to_formula(expr_of(size).xreplace(scope), known))

    def type(self, dtype: torch.dtype, shape: Sequence[Size], scope: Scope) -> str:
        def write() -> str:
            sizes = ", ".join(self.size(size, scope) for size in shape)
            return f"!graph.tensor<{dtype_name(dtype)}[{sizes}]>"

        return self._alias((dtype, _key(shape), *scope.items()), "!t", write)

    def layout(self, tensor: torch.Tensor) -> str:
        def write() -> str:
            fields = [f'device = "{tensor.device}"']
            if (order := memory_order(tensor)) != sorted(order):
                fields.append(f"order = {order}")
            if not is_dense(tensor):
                fields.append("gaps = true")
            if repeats := [dim for dim, step in enumerate(tensor.stride()) if not example_of(step)]:
                fields.append(f"repeats = {repeats}")
            return f"#graph.layout<{', '.join(fields)}>"

        return self._alias((tensor.device, _key(tensor.shape), _key(tensor.stride())), "#l", write)

    def location(self, node: Node) -> str:
        def write() -> str:
            frame = nodes.users_frame(node)
            return f"loc({quoted(frame[0])}:{frame[1]}:0)" if frame else "loc(unknown)"

        return f"loc({self._alias(node.stack_trace, '#at', write)})"

    def operation(self, expr: Expr, args: Sequence[Value], scope: Scope) -> tuple[str, str]:
        """The op of an expression whose operands have been written, and its type."""
        options = list(expr.options)
        if expr.op == "index":
            wraps, place, *dims = options
            text = f"index {names(args)} dims {dims} at {place}{attributes(wraps=bool(wraps))}"
        elif expr.op == "put":
            text = f"put {names(args)} dims {options[1:]} at {options[0]}"
        elif expr.op == "product":
            text = f"product {names(args[:2])}{''.join(f' plus {each.name}' for each in args[2:])}"
            text += attributes(narrow=bool(options))
        elif expr.op == "attention":
            pairs = zip(options, args[3:], strict=True)
            others = "".join(f" {('mask', 'keeps', 'sinks')[at]} {it.name}" for at, it in pairs)
            text = f"attention {names(args[:3])}{others} scale 0x{expr.data.hex()}"
        elif expr.op in REDUCTIONS:
            text = f"reduce {expr.op} {names(args)} {options}"
        elif expr.op in _FORMS:
            sizes = [f"<{self.size(size, scope)}>" for size in expr.sizes]
            fields = {"args": names(args), "options": options, "data": expr.data.hex()}
            text = f"{expr.op} {_FORMS[expr.op].format(sizes=sizes, **fields)}"
            text += attributes(revised=expr.op == "convert" and bool(options))
        else:
            text = f"elementwise {expr.op} {names(args)}"
        result = self.type(expr.dtype, expr.shape, scope)
        return f"{text} : ({types(args)}) -> {result}", result


def _key(sizes: Sequence[Size]) -> tuple[Any, ...]:
    return tuple(size if isinstance(size, int) else expr_of(size) for size in sizes)


def _is_positive(formula: Formula) -> bool:
    """Given that sizes are."""
    if isinstance(formula, int):
        return formula > 0
    return formula[0] == "s" or all(map(_is_positive, formula[1:]))
