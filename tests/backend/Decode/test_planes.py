"""Codes that are put together from planes of bits, in blocks that lie at any address."""

import os
import platform
import random
import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.targets import GPU, MAIN_TARGETS, check, random_bits, run

NVIDIA = ["sm_90", GPU]


def planes(packed, bits, length):
    """In each run of `length` bytes, the lowest fields come first."""
    runs = packed.unflatten(-1, (-1, length))
    return torch.stack([runs >> at & 2**bits - 1 for at in range(0, 8, bits)], -2).flatten(-3)


def random_planes(seed):
    """A decode of blocks, and the bytes of one. Its values are whole numbers that 16 bits hold."""
    draw = random.Random(seed).choice
    weights, head = draw([32, 128, 256]), draw([0, 1, 2, 2, 4, 8])
    widths = draw([(4, 1), (4, 2), (2, 1), (1, 2), (2, 2, 1), (4, 2, 1), (1, 1), (4,)])
    sizes = [weights * bits // 8 for bits in widths]
    lengths = [min(size, draw([1, 4, 16, 32, 64])) for size in sizes]
    flip, join = draw([0, 0, 1, 2]), draw([torch.bitwise_or, torch.bitwise_xor, torch.add])

    def decode(blocks, dtype):
        codes, at = None, 0
        for part, bits, length in zip(
            blocks[..., head:].split(sizes, -1), widths, lengths, strict=True
        ):
            plane = planes(part, bits, length) << at
            codes, at = plane if codes is None else join(codes, plane), at + bits
        return ((codes ^ flip).int() - 2 ** (at - 1)).to(dtype).flatten(1)

    return decode, weights, head + sum(sizes)


def assert_each_weight(decode, blocks, dtype, target):
    weight = decode(blocks, dtype)
    # Small whole numbers keep every sum exact, and a wrong weight changes nearly all of them.
    x = torch.randint(-1, 2, (16, weight.shape[1])).to(dtype)
    actual = run(lambda x, blocks: F.linear(x, decode(blocks, dtype)), x, blocks, target=target)
    assert torch.equal(actual.cpu(), (x.double() @ weight.double().t()).to(dtype))


def check_random_planes(seed, target):
    decode, weights, size = random_planes(seed)
    blocks = random_bits(16, 768 // weights, size)
    dtype = [torch.bfloat16, torch.float16, torch.float32][seed % 3]
    check(decode, blocks, dtype, target=target)
    assert_each_weight(decode, blocks, dtype, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FLY_TORCH_LAYOUTS", "16"))))
def test_random_planes(seed, target):
    check_random_planes(seed, target)


def after_a_head(blocks, dtype):
    return blocks[..., 1:].contiguous().view(torch.int8).to(dtype).flatten(1)


def narrow_loads(blocks):
    x = torch.ones(1, after_a_head(blocks, torch.half).shape[1]).half()
    report = fly_torch.explain(
        lambda x, blocks: x @ after_a_head(blocks, torch.half).t(), x, blocks, target="sm_90"
    )
    return len(re.findall(r"ld\.global(?!.*\.v4\.b32|.*\.v2\.b64)", report.kernels[0].asm))


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("container", [torch.uint8, torch.int16, torch.int32])
def test_chunks_stay_inside_the_tensor(container, target):
    """The simulator stops at a read outside. Only the first tensor is a whole number of chunks."""
    blocks = random_bits(17, 5, 1 + 64 // container.itemsize, dtype=container)
    whole, ragged, shifted = blocks[:16].clone(), blocks, blocks[1:]
    for each in (whole, ragged, shifted):
        assert_each_weight(after_a_head, each, torch.float16, target)
    assert narrow_loads(whole) == 0 < narrow_loads(ragged)


def test_four_codes_share_each_bitwise_op():
    def linear(x, low, high):
        codes = planes(low, 4, 32) | planes(high, 1, 32) << 4
        return x @ codes.half().t()

    parts = random_bits(4096, 2048), random_bits(4096, 512)
    (kernel,) = fly_torch.explain(
        linear, torch.ones(1, 4096).half(), *parts, target="sm_90"
    ).kernels
    weights = 8 * kernel.asm.count("mma.sync")
    assert len(re.findall(r"\t(and|or|shl|shr|bfe|lop3|selp|prmt)\.", kernel.asm)) < 4 * weights


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_nvidia_converts_float8_itself(stored, dtype, target):
    codes = torch.cat([torch.arange(256).byte(), random_bits(768)]).view(stored)
    check(lambda codes: codes.to(dtype), codes, target=target)
    for chip, converts in [("sm_80", False), ("sm_89", True)]:
        (kernel,) = fly_torch.explain(lambda codes: codes.to(dtype), codes, target=chip).kernels
        assert ("cvt.rn.f16x2.e" in kernel.asm) == converts


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")
def test_avx2_looks_weights_up_with_no_move_between_halves_and_no_branch_for_a_scale():
    parts = torch.ops.fly.quantize(torch.randn(64, 1024), "mxfp4")
    (kernel,) = fly_torch.explain(
        lambda x: torch.ops.fly.linear(x, parts, "mxfp4"), torch.ones(1, 1024), target="x86-64-v3"
    ).kernels
    (loop,) = [block for block in re.split(r"\tj\w+\t", kernel.asm) if "vfmadd" in block]
    assert "vpshufb" in loop and not re.search(r"vperm[qd]", loop)
