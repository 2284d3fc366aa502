"""Decodes of small floats, and the AMD chips that have an instruction for each."""

from typing import NamedTuple

import torch
from fly_torch._tools.workloads import E2M1


def nibbles(packed):
    return torch.stack([packed >> 4, packed & 15], -1)


def sixes(packed):
    a, b, c = packed.unflatten(-1, (-1, 3)).unbind(-1)
    return torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1) & 63


def small_float(codes, exponent_bits, mantissa_bits):
    exponent = (codes.int() >> mantissa_bits) % 2**exponent_bits
    significand = codes % 2**mantissa_bits + (exponent > 0) * 2**mantissa_bits
    magnitude = significand * 2.0 ** (
        exponent.clamp(min=1) - mantissa_bits - 2 ** (exponent_bits - 1) + 1
    )
    return torch.where(codes >> exponent_bits + mantissa_bits > 0, -magnitude, magnitude)


def float8(name):
    return lambda packed: packed.view(getattr(torch, f"float8_{name}")).float()


class Conversion(NamedTuple):
    decode: object
    opcode: str
    chips: list


OCP = ["gfx950", "gfx1201"]
FP4, FP8, BF8 = "v_cvt_scalef32_pk_f32_fp4", "v_cvt_pk_f32_fp8", "v_cvt_pk_f32_bf8"
CONVERSIONS = {
    "fp4 by a table": Conversion(lambda p: torch.tensor(E2M1)[nibbles(p).long()], FP4, OCP[:1]),
    "fp4 by arithmetic": Conversion(
        lambda p: (small_float(nibbles(p), 2, 1) * 4).bfloat16(), FP4, OCP[:1]
    ),
    "fp4 from two places": Conversion(
        lambda p: small_float(p & 7 | p.flip(0) >> 4 & 8, 2, 1), FP4, OCP[:1]
    ),
    "fp4 but for -0": Conversion(lambda p: small_float(nibbles(p), 2, 1) + 0.0, FP4, OCP[:1]),
    "almost fp4": Conversion(lambda p: torch.tensor([*E2M1[:15], -7])[nibbles(p).long()], FP4, []),
    "e2m3": Conversion(
        lambda p: small_float(sixes(p), 2, 3), "v_cvt_scalef32_pk32_f32_fp6", OCP[:1]
    ),
    "e3m2": Conversion(
        lambda p: small_float(sixes(p), 3, 2), "v_cvt_scalef32_pk32_f32_bf6", OCP[:1]
    ),
    "e3m2 in bytes": Conversion(
        lambda p: small_float(p & 63, 3, 2), "v_cvt_scalef32_pk32_f32_bf6", OCP[:1]
    ),
    "e4m3": Conversion(float8("e4m3fn"), FP8, OCP),
    "e5m2": Conversion(float8("e5m2"), BF8, OCP),
    "e4m3fnuz": Conversion(float8("e4m3fnuz"), FP8, ["gfx942"]),
    "e5m2fnuz": Conversion(float8("e5m2fnuz"), BF8, ["gfx942"]),
}
