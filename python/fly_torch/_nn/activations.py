"""How one layer quantises its input: a mode, and the scales that it was calibrated with."""

from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._ops.activations import MODES, PUBLIC_MODES

# A layer's buffers. A mode has the first few.
SCALES = ("input_scale", "input_zero_point")
# In place of a mode, it stands for whatever a checkpoint's settings name.
CHECKPOINT = "checkpoint"


class Activations(NamedTuple):
    mode: str
    # In float32. Each has no dimension, or a value for each expert.
    scales: tuple[Tensor, ...] = ()

    def check(self, experts: list[int]) -> None:
        for name, each in zip(SCALES, self.scales, strict=False):
            if each.dtype != torch.float32 or list(each.shape) not in ([], experts):
                raise ValueError(
                    f"expected {name} to be one float32{' or one for each expert' * bool(experts)}"
                    f", but got {each.dtype} of shape {list(each.shape)}"
                )
        if not self.scales or self.scales[0].is_meta:
            return
        step, *zero_points = self.scales
        if not (step.isfinite() & (step > 0)).all():
            raise ValueError(f"expected {SCALES[0]} to be positive, but got {step.tolist()}")
        if any((each != each.round().clamp(-128, 127)).any() for each in zero_points):
            raise ValueError(f"expected {SCALES[1]} to be a whole number from -128 to 127")

    def rounded(self, x: Tensor) -> Tensor:
        """For a product that cannot quantise `x` itself. Gradients pass straight through."""
        values, factors = MODES[self.mode].quantize(x.detach(), *self.scales)
        values = values if factors is None else values.float() * factors
        return values.to(x.dtype) + (x - x.detach())


def one_if_equal(scales: Tensor) -> Tensor:
    """Experts with the same scale share a row's quantised values."""
    return scales[0] if not scales.is_meta and (scales == scales[0]).all() else scales


def scale_names(mode: str | None) -> tuple[str, ...]:
    return () if mode is None else SCALES[: MODES[mode].stored]


def asked_for(mode: object, *also: str) -> Activations | None:
    """Of a user's `activations=`."""
    if mode is None:
        return None
    known = [*PUBLIC_MODES, *also]
    if not isinstance(mode, str) or mode not in known:
        raise ValueError(f"expected activations to be None or one of {known}, not {mode!r}")
    return Activations(mode)
