"""Products of 8-bit integers are exact for every mix of signs, on each integer instruction."""

import itertools
import re

import pytest
import torch
from support.narrow import run_seeing_code
from support.targets import DOT_LEVELS, GPU, HIP, assert_same_bits, chip_of, random_bits

S8, U8 = torch.int8, torch.uint8
# For one row of activations, and for many.
INSTRUCTIONS = {
    "x86-64": ("", ""),
    "x86-64-v3": ("vpmaddubsw.*ymm",) * 2,
    "x86-64-v4": ("vpmaddubsw.*zmm",) * 2,
    "x86-64-v3-vnni": (r"\{vex\}\s+vpdpbusd",) * 2,
    "x86-64-v4-vnni": ("vpdpbusd.*zmm",) * 2,
    "x86-64-v4-amx": ("vpdpbusd", "tdpb[su][su]d"),
    "aarch64-dotprod": ("[su]dot",) * 2,
    "aarch64-i8mm": ("[su]dot", "[su]mmla"),
    "sm_75": ("dp4a",) * 2,
    "sm_80": (r"mma\.sync\S*m16n8k32\S*s32",) * 2,
    "sm_90:splits=1": (r"mma\.sync\S*m16n8k32\S*s32", r"wgmma\S*k32\.s32"),
    "gfx900": ("", ""),
    "gfx906": ("v_dot4_[iu]32_[iu]8",) * 2,
    "gfx90a": ("v_mfma_i32_16x16x16i8",) * 2,
    "gfx942": ("v_mfma_i32_16x16x32_i8",) * 2,
    "gfx950": ("v_mfma_i32_16x16x64_i8",) * 2,
    "gfx1030": ("v_dot4c?_[iu]32_[iu]8",) * 2,
    "gfx1100": ("v_dot4_[iu]32_i?u8", "v_wmma_i32_16x16x16_iu8"),
    "gfx1201": ("v_wmma_i32_16x16x16_iu8",) * 2,
}
CHIPS = [*DOT_LEVELS, *(each for each in INSTRUCTIONS if each.startswith(("sm", "gfx")))]
EXTREMES = {S8: [-128, 127, -1, 0], U8: [255, 128, 127, 0]}
SIGNS = list(itertools.product(EXTREMES, repeat=2))


def product(x, weight):
    """`torch._int_mm` takes only some of the signs."""
    return x.int() @ weight.int().t()


def with_extremes(rows, depth, dtype, first):
    """Whole rows of each extreme code, which no sum of pairs could saturate on unnoticed."""
    codes = random_bits(rows, depth, dtype=dtype)
    extremes = torch.tensor(EXTREMES[dtype], dtype=dtype).roll(-first)[:rows]
    codes[: len(extremes)] = extremes[:, None]
    return codes


def check(x, weight, target, function=product, **options):
    actual, listings = run_seeing_code(function, x, weight, target=target, **options)
    assert_same_bits(actual, product(x, weight))
    return listings


@pytest.mark.parametrize("target", [*CHIPS, "x86-64", "cpu", GPU, HIP])
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("signs", SIGNS, ids=lambda pair: "-".join(map(str, pair)))
def test_extreme_codes(signs, rows, target):
    x, weight = with_extremes(rows, 256, signs[0], 0), with_extremes(19, 256, signs[1], 1)
    listings = check(x, weight, target)
    wanted = INSTRUCTIONS.get(re.sub(":(?!splits).*", "", chip_of(target)), ("", ""))[rows > 2]
    assert re.search(wanted, "".join(listings))


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("side", ["lhs", "rhs"])
@pytest.mark.sampled
def test_a_swapped_sign_is_caught(side, target):
    rows = 20 if target.endswith(("amx", "i8mm")) else 2
    x, weight = with_extremes(rows, 256, U8, 0), with_extremes(19, 256, U8, 0)

    def swap(mlir):
        assert f"{side} ui8" in mlir
        return mlir.replace(f"{side} ui8", f"{side} i8")

    with pytest.raises(AssertionError, match="differ"):
        check(x, weight, target, edit=swap)


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", GPU, HIP])
@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 8, 40), (3, 33, 1000), (70, 50, 4144)])
@pytest.mark.sampled
def test_int_mm_of_any_size(shape, target):
    m, n, k = shape
    x, weight = random_bits(m, k, dtype=S8), random_bits(n, k, dtype=S8)
    check(x, weight, target, product if target == "cuda" else lambda a, b: torch._int_mm(a, b.t()))


@pytest.mark.parametrize("target", ["cpu", "gfx942", GPU])
def test_a_sum_wraps_as_int32_does(target):
    ones = torch.full((2, 1 << 16), 255, dtype=U8)
    assert product(ones, ones).max() < 0
    check(ones, ones, target)
