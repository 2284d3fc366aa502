"""Writes a group of nodes as the region that the compiler reads (backend/Import/Region.h)."""

import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from fly_torch import _C, _native
from fly_torch._frontend.partition import Group
from fly_torch._frontend.sizes import (
    Formula,
    Size,
    UnsupportedError,
    dense_strides,
    evaluate,
    example_of,
    memory_order,
    same_shape,
    to_formula,
)
from fly_torch._frontend.translate.expr import Expr, Operand, is_tensor, require, reshape, value_of

# A GPU kernel has 4 KiB for its arguments.
_MAX_ARGUMENTS = 400

# Where a size symbol's value is found: a node that is that integer, or a tensor's dimension.
SymbolSource = tuple[Node, int | None]


class RejectedError(Exception):
    """A node of the group cannot be compiled after all."""

    def __init__(self, node: Node, reason: str, eager_refuses: bool = False) -> None:
        super().__init__(reason)
        self.node = node
        self.eager_refuses = eager_refuses


@dataclass(frozen=True)
class Region:
    description: str
    tensors: list[Node]
    symbols: list[SymbolSource]
    integers: list[Node]
    # Of each root. The kernel gives them all the first one's.
    shapes: list[list[Formula]]

    def example_sizes(self) -> list[int]:
        return _example_sizes(self.symbols)


def _example_sizes(symbols: Iterable[SymbolSource]) -> list[int]:
    return [
        example_of(value_of(node) if dim is None else value_of(node).shape[dim])
        for node, dim in symbols
    ]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_symbols(graph: torch.fx.Graph) -> dict[sympy.Symbol, SymbolSource]:
    sources: dict[sympy.Symbol, SymbolSource] = {}
    for node in graph.nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt):
            sources.setdefault(value.node.expr, (node, None))
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    sources.setdefault(size.node.expr, (node, dim))
    return sources


class _Writer:
    def __init__(self, device: torch.device, sources: dict[sympy.Symbol, SymbolSource]) -> None:
        self.device = device
        self.sources = sources
        self.entries: list[dict[str, Any]] = []
        self.positions: dict[Node | Expr, int] = {}
        self.tensors: list[Node] = []
        self.symbols: dict[sympy.Symbol, int] = {}
        self.integers: dict[Node, int] = {}

    def _number_of(self, symbol: sympy.Symbol) -> int:
        require(symbol in self.sources, f"the graph does not say what the size {symbol} is")
        return self.symbols.setdefault(symbol, len(self.symbols))

    def _formulas(self, sizes: Sequence[Size]) -> list[Formula]:
        return [to_formula(size, self._number_of) for size in sizes]

    def _add(self, source: Node | Expr, op: str, **fields: object) -> int:
        value = value_of(source)
        entry = {"op": op, "dtype": dtype_name(value.dtype), "shape": self._formulas(value.shape)}
        self.entries.append(entry | {name: each for name, each in fields.items() if each})
        self.positions[source] = len(self.entries) - 1
        return self.positions[source]

    def write(self, operand: Operand) -> Any:
        if isinstance(operand, bool):
            return ["bool", int(operand)]
        if isinstance(operand, int):
            return ["uint" if operand >= 2**63 else "int", _native.as_int64(operand)]
        if isinstance(operand, float):
            return ["float", struct.unpack("q", struct.pack("d", operand))[0]]
        if operand in self.positions:
            return self.positions[operand]
        if isinstance(operand, Expr):
            return self._add(
                operand,
                operand.op,
                args=[self.write(arg) for arg in operand.args],
                options=list(operand.options),
                sizes=self._formulas(operand.sizes),
                data=operand.data.hex(),
            )
        if not is_tensor(operand):
            return ["runtime", self.integers.setdefault(operand, len(self.integers))]
        self.tensors.append(operand)
        return self._add(
            operand, "input" if value_of(operand).device == self.device else "host_scalar"
        )

    def example_launch(self) -> _C.Example:
        sizes = _example_sizes(map(self.sources.__getitem__, self.symbols))
        tensors = []
        for entry in (self.entries[self.positions[tensor]] for tensor in self.tensors):
            shape = [evaluate(size, sizes) for size in entry["shape"]]
            strides = dense_strides(shape, range(len(shape)))
            tensors.append(_C.Layout(0, entry["dtype"], shape, strides))
        return _C.Example(tensors, sizes)


def write_region(group: Group, sources: dict[sympy.Symbol, SymbolSource]) -> Region:
    """Also has the compiler check the region. Raises RejectedError."""
    first = value_of(group.like or group.roots[0])
    writer = _Writer(first.device, sources)
    owners: list[Node] = []
    for node in sorted(group.nodes):
        try:
            writer.positions[node] = writer.write(group.nodes[node])
            arguments = len(writer.tensors) + len(writer.symbols) + len(writer.integers)
            require(
                arguments <= _MAX_ARGUMENTS, f"its kernel needs over {_MAX_ARGUMENTS} arguments"
            )
        except UnsupportedError as error:
            raise RejectedError(node, str(error)) from None
        owners += [node] * (len(writer.entries) - len(owners))

    outputs = []
    for root in group.roots:
        if same_shape(value_of(root).shape, first.shape):
            outputs.append({"node": writer.write(root), "order": memory_order(value_of(root))})
        else:
            order = list(range(first.ndim))
            outputs.append({"node": writer.write(reshape(root, first.shape)), "order": order})
    region = {
        "device": first.device.type,
        "device_index": first.device.index or 0,
        "default_float": dtype_name(torch.get_default_dtype()),
        "symbols": len(writer.symbols),
        "integers": len(writer.integers),
        "nodes": writer.entries,
        "inputs": [writer.positions[tensor] for tensor in writer.tensors],
        "outputs": outputs,
    }
    description = _C.describe(json.dumps(region, separators=(",", ":")))
    if rejection := _C.check_region(description, writer.example_launch()):
        raise RejectedError(owners[rejection.node], rejection.reason, rejection.eager_refuses)
    symbols = [sources[symbol] for symbol in writer.symbols]
    shapes = [writer.entries[writer.positions[root]]["shape"] for root in group.roots]
    return Region(description, writer.tensors, symbols, list(writer.integers), shapes)
