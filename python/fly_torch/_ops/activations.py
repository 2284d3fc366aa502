"""How each value of `activations=` quantises a product's input. docs/activations.md defines the
public ones. The others are for checkpoints that were calibrated with them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fly_torch._formats.format import divide, split_last
from fly_torch._formats.microscaling import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    MX_BLOCK,
    SmallFloat,
    apply_e8m0,
    remove_e8m0,
)

Quantized = tuple[Tensor, Tensor | None]


class Mode(NamedTuple):
    # Gives what is multiplied, which x's dtype holds exactly, and any factor for the sums of a row.
    quantize: Callable[..., Quantized]
    # How many tensors it takes after x. They come last among the op's parts.
    stored: int = 0
    # How many neighbours in a row decide a value's step. None stands for all.
    span: int | None = None


def _to_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127).to(torch.int8)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(E4M3)


def _step(extent: Tensor, steps: float) -> Tensor:
    return divide(extent, steps).clamp(min=torch.finfo(torch.float32).tiny)


def _by_rows(narrow: Callable[[Tensor], Tensor], largest: float, x: Tensor) -> Quantized:
    step = _step(x.float().abs().amax(-1, keepdim=True), largest)
    return narrow(x.float() / step), step


def _by_stored_step(narrow: Callable[[Tensor], Tensor], x: Tensor, step: Tensor) -> Quantized:
    return narrow(x.float() / step.float()), step.float()


def _by_capped_rows(x: Tensor, largest_step: Tensor) -> Quantized:
    step = _step(x.float().abs().amax(-1, keepdim=True), 448)
    return _by_stored_step(_to_fp8, x, step.minimum(largest_step.float()))


def _around_zero_point(x: Tensor, step: Tensor, zero_point: Tensor) -> Quantized:
    codes = ((x.float() / step.float()).round() + zero_point.float()).clamp(-128, 127)
    return codes - zero_point.float(), step.float()


def _by_range_of_rows(x: Tensor) -> Quantized:
    least = x.float().amin(-1, keepdim=True).clamp(max=0)
    step = _step(x.float().amax(-1, keepdim=True).clamp(min=0) - least, 255)
    return _around_zero_point(x, step, -128 - (least / step).round())


def _in_groups(
    size: int, round_groups: Callable[..., Tensor], x: Tensor, *stored: Tensor
) -> Quantized:
    """A row's last group may be short."""
    missing = -x.shape[-1] % size
    groups = split_last((F.pad(x, (0, missing)) if missing else x).float(), size)
    values = round_groups(groups, *(each[..., None] for each in stored)).flatten(-2)
    return values[..., :-missing] if missing else values, stored[0] if stored else None


def _round_by_peak(narrow: Callable[[Tensor], Tensor], largest: float, groups: Tensor) -> Tensor:
    step = _step(groups.abs().amax(-1, keepdim=True), largest)
    return narrow(groups / step).float() * step


def _round_by_power_of_two(groups: Tensor) -> Tensor:
    exact = _step(groups.abs().amax(-1, keepdim=True), 448)
    below = (exact.view(torch.int32) >> 23 << 23).view(torch.float32)
    step = torch.where(below == exact, below, 2 * below)
    return _to_fp8(groups / step).float() * step


def _round_to_nvfp4(groups: Tensor, overall: Tensor) -> Tensor:
    steps = _to_fp8(divide(groups.abs().amax(-1, keepdim=True), 6) / overall).float()
    # A step of 0 gives zeros, whatever the codes are.
    return _round_to_small(E2M1, groups / (steps.clamp(min=2**-9) * overall)) * steps


def _round_to_small(element: SmallFloat, values: Tensor) -> Tensor:
    return element.values_of(element.codes_of(values))


def _by_blocks(
    narrow: Callable[[Tensor], Tensor], largest: float, up_from: float, x: Tensor
) -> Quantized:
    """A row's last block may be short."""
    missing = -x.shape[-1] % MX_BLOCK
    scaled, scales = remove_e8m0(F.pad(x, (0, missing)) if missing else x, largest, up_from)
    values = apply_e8m0(narrow(scaled).float(), scales)
    return values[..., :-missing] if missing else values, None


def _microscaled(element: SmallFloat, up_from: float = 2) -> Mode:
    narrow = functools.partial(_round_to_small, element)
    quantize = functools.partial(_by_blocks, narrow, element.magnitudes[-1], up_from)
    return Mode(quantize, span=MX_BLOCK)


def _mxfp8(up_from: float = 2) -> Mode:
    return Mode(functools.partial(_by_blocks, _to_fp8, 448, up_from), span=MX_BLOCK)


def _grouped(size: int, round_groups: Callable[..., Tensor], stored: int = 0) -> Mode:
    return Mode(functools.partial(_in_groups, size, round_groups), stored, size)


# Stored layers name these, so none may change.
MODES = {
    "int8": Mode(functools.partial(_by_rows, _to_int8, 127)),
    "fp8": Mode(functools.partial(_by_rows, _to_fp8, 448)),
    "mxfp8": _mxfp8(),
    "mxfp6": _microscaled(E2M3),
    "mxfp4": _microscaled(E2M1),
    "_static_int8": Mode(functools.partial(_by_stored_step, _to_int8), stored=1, span=1),
    "_static_fp8": Mode(functools.partial(_by_stored_step, _to_fp8), stored=1, span=1),
    "_static_asymmetric_int8": Mode(_around_zero_point, stored=2, span=1),
    "_capped_fp8": Mode(_by_capped_rows, stored=1),
    "_asymmetric_int8": Mode(_by_range_of_rows),
    "_full_range_int8": Mode(functools.partial(_by_rows, _to_int8, 127.5)),
    **{
        f"_{name}_by_{size}": _grouped(size, functools.partial(_round_by_peak, narrow, largest))
        for name, narrow, largest in (("fp8", _to_fp8, 448), ("full_range_int8", _to_int8, 127.5))
        for size in (32, 64, 128)
    },
    "_fp8_by_128_ceil": _grouped(128, _round_by_power_of_two),
    "_nvfp4": _grouped(16, _round_to_nvfp4, stored=1),
    # A block's largest value is rounded to the element's precision before it sets the scale.
    "_mxfp4_even": _microscaled(E2M1, 2 - 2**-2),
    "_mxfp6_even": _microscaled(E2M3, 2 - 2**-4),
    "_mxfp6_e3m2_even": _microscaled(E3M2, 2 - 2**-3),
    "_mxfp8_even": _mxfp8(2 - 2**-4),
    # compressed-tensors rounds it to the precision of FP4.
    "_mxfp8_ct": _mxfp8(2 - 2**-2),
    # No value is clipped.
    "_mxfp4_ceil": _microscaled(E2M1, 1.5 + 2**-23),
    "_mxfp8_ceil": _mxfp8(1.75 + 2**-23),
}
PUBLIC_MODES = [name for name in MODES if not name.startswith("_")]


def find_mode(name: str) -> Mode:
    if name not in MODES:
        raise ValueError(f"expected activations to be None or one of {PUBLIC_MODES}, not {name!r}")
    return MODES[name]


def has_integer_codes(name: str | None) -> bool:
    return name is not None and "int8" in name


def split_parts(
    parts: Sequence[Tensor], activations: str | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Those of the weight, and those of the mode."""
    count = len(parts) - (0 if activations is None else find_mode(activations).stored)
    return parts[:count], parts[count:]
