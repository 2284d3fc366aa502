"""What a CPU with no wide permutes and no mask registers does in their place."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.small_floats import CONVERSIONS
from support.targets import AVX2, check, random_bits, run

pytestmark = pytest.mark.parametrize("target", [AVX2])


def asm_of(function, *args, target):
    (kernel,) = fly_torch.explain(function, *args, target=target).kernels
    return kernel.asm


def assert_product_gives_each_weight(decode, *parts, target):
    weight = decode(*parts)
    linear = lambda x, *parts: F.linear(x, decode(*parts))  # noqa: E731
    for x in torch.eye(weight.shape[1]).split(16):
        assert torch.equal(run(linear, x, *parts, target=target), x @ weight.t())
    return asm_of(linear, x, *parts, target=target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["e2m3", "e3m2", "e3m2 in bytes", "e4m3", "e5m2"])
def test_small_floats_go_by_way_of_halves(name, dtype, target):
    def decode(packed):
        return CONVERSIONS[name].decode(packed).flatten(1).to(dtype)

    packed = random_bits(32, 192)
    check(decode, packed, target=target)
    assert "vcvtph2ps" in asm_of(decode, packed, target=target)


def test_a_product_of_six_bit_floats(target):
    decode = lambda packed: CONVERSIONS["e3m2"].decode(packed).flatten(1)  # noqa: E731
    asm = assert_product_gives_each_weight(decode, random_bits(8, 192), target=target)
    assert "vcvtph2ps" in asm and "vpblendvb" not in asm


BOOK = torch.arange(-1024, 1024).mul(37).to(torch.int8).view(torch.int64)
SIGNS = {
    "a byte": lambda codes: codes,
    "seven bits, and their hash": lambda codes: (codes.int() >> 1) * 77 ^ codes.int() >> 1,
    "a signed byte": lambda codes: codes.view(torch.int8).int() * 5 // 3,
    "a divisor that is never zero": lambda codes: 9999 // ((codes.int() & 63) + 1),
}


@pytest.mark.parametrize("name", SIGNS)
def test_the_signs_of_a_code_books_entry_are_loaded_as_one_mask(name, target):
    def decode(entries, signs):
        points = BOOK[entries.long()][..., None].view(torch.int8)
        flips = SIGNS[name](signs)[..., None] >> torch.arange(8, dtype=torch.uint8) & 1
        return torch.where(flips != 0, -points, points).flatten(1).float()

    every_sign = torch.arange(256, dtype=torch.uint8).view(8, 32)
    asm = assert_product_gives_each_weight(decode, random_bits(8, 32), every_sign, target=target)
    assert "vpblendvb" in asm and "vpcmpeqb" not in asm
