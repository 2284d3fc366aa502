"""How each value of `activations=` quantises a product's input. docs/activations.md defines the
public ones. The others are for checkpoints that were calibrated with them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fly_torch._formats.format import divide
from fly_torch._formats.microscaling import (
    E2M1,
    E2M3,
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


def _to_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127).to(torch.int8)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(E4M3)


def _by_rows(narrow: Callable[[Tensor], Tensor], largest: float, x: Tensor) -> Quantized:
    step = divide(x.float().abs().amax(-1, keepdim=True), largest)
    step = step.clamp(min=torch.finfo(torch.float32).tiny)
    return narrow(x.float() / step), step


def _by_stored_step(narrow: Callable[[Tensor], Tensor], x: Tensor, step: Tensor) -> Quantized:
    return narrow(x.float() / step.float()), step.float()


def _round_to_small(element: SmallFloat, values: Tensor) -> Tensor:
    return element.values_of(element.codes_of(values))


def _by_blocks(narrow: Callable[[Tensor], Tensor], largest: float, x: Tensor) -> Quantized:
    """A row's last block may be short."""
    missing = -x.shape[-1] % MX_BLOCK
    scaled, scales = remove_e8m0(F.pad(x, (0, missing)) if missing else x, largest)
    values = apply_e8m0(narrow(scaled).float(), scales)
    return values[..., :-missing] if missing else values, None


def _microscaled(element: SmallFloat) -> Mode:
    narrow = functools.partial(_round_to_small, element)
    return Mode(functools.partial(_by_blocks, narrow, element.magnitudes[-1]))


MODES = {
    "int8": Mode(functools.partial(_by_rows, _to_int8, 127)),
    "fp8": Mode(functools.partial(_by_rows, _to_fp8, 448)),
    "mxfp8": Mode(functools.partial(_by_blocks, _to_fp8, 448)),
    "mxfp6": _microscaled(E2M3),
    "mxfp4": _microscaled(E2M1),
    "_static_int8": Mode(functools.partial(_by_stored_step, _to_int8), stored=1),
    "_static_fp8": Mode(functools.partial(_by_stored_step, _to_fp8), stored=1),
}
PUBLIC_MODES = [name for name in MODES if not name.startswith("_")]


def find_mode(name: str) -> Mode:
    if name not in MODES:
        raise ValueError(f"expected activations to be None or one of {PUBLIC_MODES}, not {name!r}")
    return MODES[name]


def split_parts(
    parts: Sequence[Tensor], activations: str | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Those of the weight, and those of the mode."""
    count = len(parts) - (0 if activations is None else find_mode(activations).stored)
    return parts[:count], parts[count:]
