"""What each direct op computes. `run` compiles a body and gives its results; all else is a view."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fly_torch import _formats
from fly_torch._formats import bits as codes
from fly_torch._frontend.direct_ops import Body, Run
from fly_torch._frontend.narrow import narrow_product
from fly_torch._ops import rows as by_rows
from fly_torch._ops.activations import MODES, split_parts
from fly_torch._ops.checks import Shape

# What an index out of range means to the caller.
_FAULTS = {
    "pack": "a value does not fit its bits",
    "_embedding": "an id or a stored index is out of range",
    "moe_linear": "an expert id or a stored index is out of range",
}


def _copy(tensor: Tensor) -> list[Tensor]:
    return [tensor]


def _view(run: Run, tensor: Tensor, *shape: int) -> Tensor:
    """`reshape`, with our own kernel for any copy."""
    # A fake tensor's `view` joins any two dimensions that have one of size 1 between them.
    ones = [dim for dim, size in enumerate(tensor.shape) if isinstance(size, int) and size == 1]
    try:
        return (tensor.squeeze(ones) if ones else tensor).view(shape)
    except (RuntimeError, ValueError):
        return run(Body(_copy, (), batched=1), [tensor])[0].view(shape)


def _rows(run: Run, tensor: Tensor) -> Tensor:
    return _view(run, tensor, math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _frozen(shape: Shape) -> Shape:
    return None if shape is None else tuple(shape)


def _unpack(
    bits: int, signed: bool, msb_first: bool, count: int | None, rows: Tensor
) -> list[Tensor]:
    return [codes.unpack_op(rows, bits, signed, msb_first, count)]


def unpack(
    run: Run,
    packed: Tensor,
    bits: int,
    signed: bool = False,
    msb_first: bool = False,
    count: int | None = None,
) -> Sequence[Tensor]:
    return run(Body(_unpack, (bits, signed, msb_first, count), batched=1), [_rows(run, packed)])


def _pack(bits: int, signed: bool, msb_first: bool, rows: Tensor) -> list[Tensor]:
    values, size = rows.long(), 1 << bits
    fits = (values >= -size // 2 * rows.is_signed()) & (values < size >> signed)
    # A value that does not fit becomes an index out of range, which kernels report.
    checked = torch.arange(size).to(torch.uint8)[torch.where(fits, values & size - 1, size)]
    return [codes.pack(checked, bits, msb_first)]


def pack(
    run: Run, values: Tensor, bits: int, signed: bool = False, msb_first: bool = False
) -> Sequence[Tensor]:
    return run(Body(_pack, (bits, signed, msb_first), batched=1), [_rows(run, values)])


def _dequantize(format: str, dtype: torch.dtype, shape: Shape, *parts: Tensor) -> list[Tensor]:
    return [_formats.decode(format, parts, shape).to(dtype)]


def dequantize(
    run: Run, parts: Sequence[Tensor], format: str, dtype: torch.dtype, shape: Shape = None
) -> Sequence[Tensor]:
    if _formats.find_format(format).by_rows:
        return run(Body(_dequantize, (format, dtype, None), batched=1), [_rows(run, parts[0])])
    return run(Body(_dequantize, (format, dtype, _frozen(shape))), parts)


def _embedding(
    format: str, dtype: torch.dtype, shape: Shape, ids: Tensor, *parts: Tensor
) -> list[Tensor]:
    return [F.embedding(ids, _formats.decode(format, parts, shape).to(dtype))]


def embedding(
    run: Run, ids: Tensor, parts: Sequence[Tensor], format: str, dtype: torch.dtype, shape: Shape
) -> Sequence[Tensor]:
    body = Body(_embedding, (format, dtype, _frozen(shape)), batched=1)
    return run(body, [_view(run, ids, ids.numel()), *parts])


def quantize(run: Run, weight: Tensor, format: str) -> Sequence[Tensor]:
    return run(Body(_formats.encode, (format,)), [weight])


def quantize_rows(run: Run, rows: Tensor, format: str) -> Sequence[Tensor]:
    return run(Body(by_rows.encode, (format,), batched=1), [_rows(run, rows)])


def dequantize_rows(
    run: Run, parts: Sequence[Tensor], format: str, dtype: torch.dtype, width: int
) -> Sequence[Tensor]:
    body = Body(by_rows.decode, (format, dtype, width), batched=len(parts))
    return run(body, [_rows(run, each) for each in parts])


class _Settings(NamedTuple):
    format: str
    shape: Shape
    transposed: bool
    activations: str | None
    # The bias comes after them.
    part_count: int

    def weight(self, others: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        parts, _ = split_parts(others[: self.part_count], self.activations)
        return _formats.decode(self.format, parts, self.shape).to(dtype)

    def quantize(
        self, x: Tensor, others: Sequence[Tensor], ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.activations is None:
            return x, None
        _, stored = split_parts(others[: self.part_count], self.activations)
        stored = [each[ids][:, None, None] if each.ndim else each for each in stored]
        values, factors = MODES[self.activations].quantize(x, *stored)
        return values.to(x.dtype), factors


def _multiply_narrow(x: Tensor, weights: Tensor, factors: Tensor | None, *bias: Tensor) -> Tensor:
    sums: Tensor = narrow_product(x, weights)
    sums = sums if factors is None else sums * factors
    return (sums + bias[0] if bias else sums).to(x.dtype)


def _linear(settings: _Settings, x: Tensor, *others: Tensor) -> list[Tensor]:
    weight, bias = settings.weight(others, x.dtype), others[settings.part_count :]
    if settings.activations is None:
        return [F.linear(x, weight.mT if settings.transposed else weight, *bias)]
    x, factors = settings.quantize(x, others)
    return [_multiply_narrow(x, weight.mT, factors, *bias)]


def _moe_linear(settings: _Settings, x: Tensor, ids: Tensor, *others: Tensor) -> list[Tensor]:
    if ids.ndim == 2:
        x, ids = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1), ids.flatten()
    x, factors = settings.quantize(x if x.ndim == 3 else x[:, None], others, ids)
    weights = settings.weight(others, x.dtype)[ids]
    bias = [each[ids][:, None] for each in others[settings.part_count :]]
    if settings.activations is not None:
        return [_multiply_narrow(x, weights.mT, factors, *bias)]
    result = torch.bmm(x, weights if settings.transposed else weights.mT)
    return [result + bias[0] if bias else result]


def moe_linear(
    run: Run,
    x: Tensor,
    parts: Sequence[Tensor],
    format: str,
    ids: Tensor | None,
    bias: Tensor | None = None,
    shape: Shape = None,
    activations: str | None = None,
    transposed: bool = False,
) -> Sequence[Tensor]:
    settings = (_Settings(format, _frozen(shape), transposed, activations, len(parts)),)
    others = [*parts] if bias is None else [*parts, bias]
    if ids is None:
        return run(Body(_linear, settings, batched=1), [_rows(run, x), *others])
    shares_experts = ids.ndim == x.ndim - 2
    if ids.ndim == x.ndim:
        batched = [_rows(run, x), _rows(run, ids)]
    else:
        x = _view(run, x, ids.numel(), *x.shape[-2:]) if shares_experts else _rows(run, x)
        batched = [x, _view(run, ids, ids.numel())]
    return run(Body(_moe_linear, settings, batched=2), [*batched, *others])


def linear(
    run: Run,
    x: Tensor,
    parts: Sequence[Tensor],
    format: str,
    bias: Tensor | None = None,
    shape: Shape = None,
    activations: str | None = None,
) -> Sequence[Tensor]:
    return moe_linear(run, x, parts, format, None, bias, shape, activations)


forward_linear = linear


def transposed_linear(
    run: Run, x: Tensor, parts: Sequence[Tensor], format: str, ids: Tensor | None, shape: Shape
) -> Sequence[Tensor]:
    return moe_linear(run, x, parts, format, ids, None, shape, transposed=True)


def fault_of(op: str) -> str:
    return f"fly::{op}: {_FAULTS.get(op, 'a stored index is out of range')}"


def compute(
    op: str, run: Run, expected: Sequence[Tensor], *args: Any, **kwargs: Any
) -> list[Tensor]:
    """`expected` are what the op's check gave."""
    try:
        results = globals()[op.lstrip("_")](run, *args, **kwargs)
    except ValueError as error:
        raise RuntimeError(f"fly::{op}: {error}") from error
    return [result.view(like.shape) for result, like in zip(results, expected, strict=True)]
