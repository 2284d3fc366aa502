"""Small floats with a scale for each block: the MX formats and NVFP4."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import (
    Format,
    divide,
    expect,
    look_up,
    one_for_each_weight,
    split_last,
)

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MX_BLOCK = 32


def _power_of_two(biased: Tensor) -> Tensor:
    return (biased << 23).view(torch.float32)


def _biased_exponent(magnitudes: Tensor) -> Tensor:
    return magnitudes.view(torch.int32) >> 23 & 255


class SmallFloat(NamedTuple):
    """One with no infinity and no NaN."""

    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def least_exponent(self) -> int:
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def magnitudes(self) -> list[float]:
        steps = 1 << self.mantissa_bits
        return [
            (step / steps + (exponent > 0)) * 2.0 ** (max(exponent - 1, 0) + self.least_exponent)
            for exponent in range(1 << self.exponent_bits)
            for step in range(steps)
        ]

    def values_of(self, codes: Tensor) -> Tensor:
        return look_up(self.magnitudes + [-each for each in self.magnitudes], codes)

    def decode(self, packed: Tensor) -> Tensor:
        return self.values_of(unpack(packed, self.bits))

    def encode(self, values: Tensor) -> Tensor:
        return pack(self.codes_of(values), self.bits)

    def codes_of(self, values: Tensor) -> Tensor:
        """To nearest, ties to even, and no further than the largest value."""
        magnitudes, least = values.abs().clamp(max=self.magnitudes[-1]), 127 + self.least_exponent
        exponents = _biased_exponent(magnitudes).clamp(min=least)
        steps = (magnitudes * _power_of_two(254 + self.mantissa_bits - exponents)).round().int()
        codes = (steps + (exponents - least << self.mantissa_bits)) & (1 << self.bits - 1) - 1
        return (codes | values.signbit().int() << self.bits - 1).to(torch.uint8)


E2M1, E2M3, E3M2 = SmallFloat(2, 1), SmallFloat(2, 3), SmallFloat(3, 2)


def apply_e8m0(values: Tensor, scales: Tensor) -> Tensor:
    blocks = split_last(values, MX_BLOCK)
    expect("scales", scales, torch.uint8, E8M0, shape=blocks.shape[:-1])
    return (blocks * scales.view(E8M0).float()[..., None]).flatten(-2)


def remove_e8m0(weight: Tensor, largest: float, up_from: float = 2) -> tuple[Tensor, Tensor]:
    """As in OCP's definition, the largest magnitude of a block gets the largest exponent. If its
    significand is `up_from` or more, it counts as the next power of two."""
    blocks = split_last(weight.float(), MX_BLOCK)
    peaks = blocks.abs().amax(-1)
    exponents = rounded = _biased_exponent(peaks)
    if up_from < 2:
        rounded = exponents + (peaks.view(torch.int32) & 2**23 - 1 >= int((up_from - 1) * 2**23))
    scales = (rounded - (int(largest).bit_length() - 1)).clamp(min=0)
    scaled = blocks * _power_of_two(254 - scales)[..., None]
    return scaled.flatten(-2), torch.where(exponents == 255, 255, scales).to(torch.uint8)


def _decode_mx(element: SmallFloat, blocks: Tensor, scales: Tensor) -> Tensor:
    expect("blocks", blocks, torch.uint8, *[torch.float4_e2m1fn_x2] * (element is E2M1))
    rows = blocks.flatten(-2) if blocks.ndim > scales.ndim else blocks
    return apply_e8m0(element.decode(rows), scales)


def _encode_mx(element: SmallFloat, weight: Tensor) -> list[Tensor]:
    scaled, scales = remove_e8m0(weight, element.magnitudes[-1])
    return [element.encode(scaled), scales]


def _decode_mxfp8(dtype: torch.dtype, weight: Tensor, scales: Tensor) -> Tensor:
    expect("weight", weight, dtype)
    return apply_e8m0(weight.float(), scales)


def _encode_mxfp8(dtype: torch.dtype, weight: Tensor) -> list[Tensor]:
    largest = torch.finfo(dtype).max
    scaled, scales = remove_e8m0(weight, largest)
    return [scaled.clamp(-largest, largest).to(dtype), scales]


def _decode_nvfp4(divides: bool, packed: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    expect("packed", packed, torch.uint8, torch.float4_e2m1fn_x2)
    blocks = split_last(E2M1.decode(packed), 16)
    expect("scales", scales, E4M3, shape=blocks.shape[:-1])
    overall = one_for_each_weight("global_scale", global_scale, blocks.shape[:-3], torch.float32)
    factors = scales.float() / overall if divides else scales.float() * overall
    return (blocks * factors[..., None]).flatten(-2)


def _encode_nvfp4(weight: Tensor) -> list[Tensor]:
    blocks, limits = split_last(weight.float(), 16), torch.finfo(E4M3)
    largest = blocks.abs().amax(-1)
    # The limit keeps every reciprocal finite.
    overall = divide(largest.amax(), 6 * limits.max).clamp(min=2.0**-120)
    scales = (divide(largest, 6) / overall).clamp(limits.tiny, limits.max).to(E4M3)
    scaled = blocks * (overall.reciprocal() / scales.float())[..., None]
    return [E2M1.encode(scaled.flatten(-2)), scales, overall]


FORMATS = {
    **{
        name: Format(functools.partial(_decode_mx, each), functools.partial(_encode_mx, each))
        for name, each in {"mxfp4": E2M1, "mxfp6_e2m3": E2M3, "mxfp6_e3m2": E3M2}.items()
    },
    **{
        name: Format(functools.partial(_decode_mxfp8, each), functools.partial(_encode_mxfp8, each))
        for name, each in {"mxfp8_e4m3": E4M3, "mxfp8_e5m2": torch.float8_e5m2}.items()
    },
    "nvfp4": Format(functools.partial(_decode_nvfp4, False), _encode_nvfp4),
    "nvfp4_ct": Format(functools.partial(_decode_nvfp4, True)),
}
