"""One thread group makes each output of a reduction. With few outputs and many terms most of the
chip would idle, so such a reduction becomes two: of chunks, and then of the chunks' results."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.nodes import is_operator
from fly_torch._frontend.sizes import example_of
from fly_torch._frontend.translate.expr import REDUCTIONS, Expr, shape_of, value_of

aten = torch.ops.aten

_LONG = 1 << 17
_FEW_OUTPUTS = 256
_CHUNK = 8192
_BY_NAME = {"sum": aten.sum.dim_IntList, "amin": aten.amin.default, "amax": aten.amax.default}


def _identity(op: str, dtype: torch.dtype) -> Any:
    if op == "sum":
        return 0
    largest = op.endswith("min")
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def _as_chunks(call: Any, source: Node, dims: list[int], op: str) -> tuple[Node, int]:
    """The terms of each output as a matrix, in row-major order."""
    shape = [example_of(size) for size in shape_of(source)]
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    outer, terms = [shape[dim] for dim in kept], math.prod(shape[dim] for dim in dims)
    rows = call(aten.permute.default, source, kept + dims)
    rows = call(aten.clone.default, rows, memory_format=torch.contiguous_format)
    rows = call(aten.view.default, rows, [*outer, terms])
    chunk = next((each for each in range(_CHUNK, 255, -1) if terms % each == 0), _CHUNK)
    if terms % chunk:
        filler = _identity(op, value_of(source).dtype)
        rows = call(aten.constant_pad_nd.default, rows, [0, -terms % chunk], filler)
    return call(aten.view.default, rows, [*outer, -1, chunk]), chunk


def _reduce_chunks(call: Any, chunks: Node, chunk: int, op: str, dtype: torch.dtype) -> Node:
    if op in _BY_NAME:
        options = {"dtype": dtype} if op == "sum" else {}
        partial = call(_BY_NAME[op], chunks, [-1], **options)
        return call(_BY_NAME[op], partial, [-1], **options)  # type: ignore[no-any-return]
    position = getattr(aten, op).default
    best = call(position, call(_BY_NAME[f"a{op[3:]}"], chunks, [-1]), -1, True)
    within = call(aten.gather.default, call(position, chunks, -1), -1, best)
    return call(aten.add.Tensor, within, call(aten.mul.Tensor, best, chunk))  # type: ignore[no-any-return]


def split_if_long(node: Node, expr: Expr) -> bool:
    """Leaves `node` without users if it splits it."""
    reduction = next((part for part in expr.parts() if part.op in REDUCTIONS), None)
    if reduction is None or len(expr.nodes()) != 1 or not is_operator(node):
        return False
    source, dims, op = expr.nodes()[0], list(reduction.options), reduction.op
    shape, result = shape_of(source), value_of(node)
    terms = math.prod(example_of(shape[dim]) for dim in dims)
    if terms < _LONG or not 0 < example_of(result.numel()) < _FEW_OUTPUTS:
        return False
    is_static = all(isinstance(size, int) for size in shape)
    if not is_static and (op not in _BY_NAME or len(dims) < 2 or len(dims) < len(shape)):
        return False

    call = functools.partial(call_before, node)
    convert = functools.partial(call, torch.ops.prims.convert_element_type.default)
    dtype = reduction.dtype
    if op in _BY_NAME:
        source = convert(source, dtype)
    if dtype.is_floating_point and dtype.itemsize < 4:
        dtype = torch.float32
    if is_static:
        total = _reduce_chunks(call, *_as_chunks(call, source, dims, op), op, dtype)
    else:
        options = {"dtype": dtype} if op == "sum" else {}
        rows = call(_BY_NAME[op], source, [-1], **options)
        total = call(_BY_NAME[op], rows, dims[:-1], **options)
    total = call(aten.view.default, convert(total, result.dtype), list(result.shape))
    node.replace_all_uses_with(total)
    return True
