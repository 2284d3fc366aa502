"""Checks the arguments of each direct op, and gives empty results: the ops' fake kernels."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fly_torch import _formats
from fly_torch._formats.format import FLOATS, describe, expect
from fly_torch._frontend.fakes import Spec, without_data
from fly_torch._ops.activations import split_parts
from fly_torch._ops.rows import layout_of

Shape = Sequence[int] | None
_INTEGERS = [getattr(torch, f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("u", "")]


def _require(condition: bool, expected: str, got: object) -> None:
    if not condition:
        raise ValueError(
            f"expected {expected}, but got {describe(got) if isinstance(got, Tensor) else got}"
        )


@contextlib.contextmanager
def _trying(format: str, specs: Sequence[Spec]) -> Iterator[list[Tensor]]:
    """Runs a format's function on tensors with no data, and says in an error what it was given."""
    _formats.find_format(format)
    with without_data():
        tensors = [spec.empty("cpu") for spec in specs]
        try:
            yield tensors
        except (ValueError, RuntimeError, IndexError) as error:
            given = ", ".join(map(describe, tensors))
            raise ValueError(f"{format!r} cannot take {given}: {error}") from error


@functools.lru_cache(1024)
def _decoded(
    format: str, specs: tuple[Spec, ...], shape: tuple[int, ...] | None
) -> tuple[int, ...]:
    with _trying(format, specs) as parts:
        weight = _formats.decode(format, parts, shape)
        _require(isinstance(weight, Tensor), "its decode to give a tensor", type(weight).__name__)
        _require(
            shape in (None, weight.shape), f"a weight of shape {shape and list(shape)}", weight
        )
        return tuple(weight.shape)


@functools.lru_cache(1024)
def _encoded(format: str, spec: Spec) -> list[Spec]:
    with _trying(format, [spec]) as (weight,):
        parts = _formats.encode(format, weight)
        _require(isinstance(parts, list | tuple), "a list of parts", type(parts).__name__)
        return [Spec.of(part) for part in parts]


def weight_shape(parts: Sequence[Tensor], format: str, shape: Shape) -> tuple[int, ...]:
    _require(len(parts) > 0, "some parts", "none")
    _require(min(shape or [0]) >= 0, "a shape with no negative size", shape)
    if _formats.find_format(format).by_rows and shape is None and len(parts) == 1 < parts[0].ndim:
        with contextlib.suppress(ValueError):
            row = Spec(parts[0].dtype, (1, int(parts[0].shape[-1])))
            return (*parts[0].shape[:-1], _decoded(format, (row,), None)[-1])
    return _decoded(format, tuple(map(Spec.of, parts)), None if shape is None else tuple(shape))


def _check_devices(first: Tensor, parts: Sequence[Tensor], **others: Tensor | None) -> None:
    for name, each in ({f"part {at}": part for at, part in enumerate(parts)} | others).items():
        if each is not None and not (each.ndim == 0 and each.device.type == "cpu"):
            _require(each.device == first.device, f"{name} on {first.device}", each.device)


def _check_codes(name: str, tensor: Tensor, bits: int, *other_dtypes: torch.dtype) -> None:
    expect(name, tensor, *_INTEGERS, *other_dtypes)
    _require(tensor.ndim > 0, f"{name} to have a dimension", tensor)
    _require(1 <= bits <= 8, "1 to 8 bits", bits)


def unpack(
    packed: Tensor,
    bits: int,
    signed: bool = False,
    msb_first: bool = False,
    count: int | None = None,
) -> Tensor:
    _check_codes("packed", packed, bits)
    most = packed.shape[-1] * packed.element_size() * 8 // bits
    if count is not None and not 0 <= count <= most:
        raise ValueError(f"expected a count of 0 to {most}, but got {count}")
    shape = (*packed.shape[:-1], most if count is None else count)
    return packed.new_empty(shape, dtype=torch.int8 if signed else torch.uint8)


def pack(values: Tensor, bits: int, signed: bool = False, msb_first: bool = False) -> Tensor:
    _check_codes("values", values, bits, torch.bool)
    size = (values.shape[-1] * bits + 7) // 8
    return values.new_empty((*values.shape[:-1], size), dtype=torch.uint8)


def dequantize(
    parts: Sequence[Tensor], format: str, dtype: torch.dtype, shape: Shape = None
) -> Tensor:
    _require(dtype in (*FLOATS, torch.float64), "a float dtype of 16 bits or more", dtype)
    sizes = weight_shape(parts, format, shape)
    _check_devices(parts[0], parts)
    return parts[0].new_empty(sizes, dtype=dtype)


def embedding(
    ids: Tensor, parts: Sequence[Tensor], format: str, dtype: torch.dtype, shape: Shape
) -> Tensor:
    weight = dequantize(parts, format, dtype, shape)
    _require(weight.ndim == 2, "parts that decode to [N, K]", list(weight.shape))
    expect("ids", ids, torch.int64, torch.int32)
    _require(ids.device == weight.device, f"ids on {weight.device}", ids.device)
    return weight.new_empty((*ids.shape, weight.shape[1]))


def quantize(weight: Tensor, format: str) -> list[Tensor]:
    expect("weight", weight, *FLOATS)
    _require(weight.ndim >= 2 and weight.numel() > 0, "a weight with rows and columns", weight)
    return [spec.empty(weight.device) for spec in _encoded(format, Spec.of(weight))]


def quantize_rows(rows: Tensor, format: str) -> list[Tensor]:
    expect("rows", rows, *FLOATS)
    row = Spec(rows.dtype, (1, int(rows.shape[-1])))
    _decoded(format, tuple(_encoded(format, row)), row.shape)
    return [
        rows.new_empty((*rows.shape[:-1], math.prod(part.spec.shape)), dtype=part.stored_dtype)
        for part in layout_of(format, row.dtype, row.shape[-1]).parts
        if not part.is_constant
    ]


def dequantize_rows(parts: Sequence[Tensor], format: str, dtype: torch.dtype, width: int) -> Tensor:
    _check_devices(parts[0], parts)
    for part in parts:
        _require(part.shape[:-1] == parts[0].shape[:-1], "the same rows in each part", part)
    return parts[0].new_empty((*parts[0].shape[:-1], width), dtype=dtype)


def _product(
    x: Tensor, sizes: Sequence[int], bias: Tensor | None, expert_ids: Tensor | None = None
) -> Tensor:
    form = "[N, K]" if expert_ids is None else "[experts, N, K]"
    _require(len(sizes) == form.count(",") + 1, f"parts that decode to {form}", list(sizes))
    expect("x", x, *FLOATS)
    if x.ndim == 0 or x.shape[-1] != sizes[-1]:
        _require(False, f"x to have {sizes[-1]} columns, as the weight {list(sizes)} has", x)
    if bias is not None:
        expect("bias", bias, x.dtype, shape=sizes[:-1])
    if expert_ids is None:
        return x.new_empty((*x.shape[:-1], sizes[-2]))
    expect("expert_ids", expert_ids, torch.int64, torch.int32)
    rows, chosen = x.shape[:-1], expert_ids.shape
    if abs(len(rows) - len(chosen)) > 1 or rows[: len(chosen)] != chosen[: len(rows)]:
        wanted = f"expert_ids of shape {list(rows)}, perhaps with one dimension more or less"
        _require(False, wanted, expert_ids)
    return x.new_empty((*max(rows, chosen, key=len), sizes[-2]))


def linear(
    x: Tensor,
    parts: Sequence[Tensor],
    format: str,
    bias: Tensor | None = None,
    shape: Shape = None,
    activations: str | None = None,
) -> Tensor:
    return moe_linear(x, parts, format, None, bias, shape, activations)


def moe_linear(
    x: Tensor,
    parts: Sequence[Tensor],
    format: str,
    expert_ids: Tensor | None,
    bias: Tensor | None = None,
    shape: Shape = None,
    activations: str | None = None,
) -> Tensor:
    _check_devices(x, parts, bias=bias, expert_ids=expert_ids)
    of_weight, of_mode = split_parts(parts, activations)
    sizes = weight_shape(of_weight, format, shape)
    for each in of_mode:
        # Experts may have one each.
        expect("the activations' scale", each, *FLOATS, shape=sizes[:-2] if each.ndim else ())
    return _product(x, sizes, bias, expert_ids)


def transposed_linear(
    x: Tensor, parts: Sequence[Tensor], format: str, expert_ids: Tensor | None, shape: Shape
) -> Tensor:
    *experts, n, k = weight_shape(parts, format, shape)
    return _product(x, (*experts, k, n), None, expert_ids)


def _naming(op: str, check: Callable[..., Any]) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except ValueError as error:
            raise RuntimeError(f"fly::{op}: {error}") from error.__cause__

    return named


CHECKS = {
    op: _naming(op, globals()[op.lstrip("_")])
    for op in (
        "unpack",
        "pack",
        "dequantize",
        "quantize",
        "linear",
        "moe_linear",
        "_transposed_linear",
        "_embedding",
        "_quantize_rows",
        "_dequantize_rows",
    )
}
CHECKS["_forward_linear"] = CHECKS["linear"]
