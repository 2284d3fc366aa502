"""Codes that are put together from planes of bits, in blocks that lie at any address."""

import functools
import os
import platform
import re

import fly_torch
import pytest
import torch
from support.planes import assert_each_weight, check_random_planes, planes
from support.products import avx512_main_loop
from support.targets import ALL_TARGETS, GPU, MAIN_TARGETS, check, random_bits

pytestmark = pytest.mark.sampled
NVIDIA = ["sm_90", GPU]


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


def scaled_planes(widths, dtype):
    """Every sum is exact."""

    def linear(x, scales, *parts):
        starts = [sum(widths[:at]) for at in range(len(widths))]
        pieces = [planes(*it, 32) << at for *it, at in zip(parts, widths, starts, strict=True)]
        codes = functools.reduce(torch.bitwise_or, pieces).float() - 2 ** starts[-1]
        weight = codes.unflatten(1, (scales.shape[1], -1)) * scales.float()[..., None]
        return x @ weight.flatten(1).to(dtype).t()

    x = torch.randint(-1, 2, (1, 512)).to(dtype)
    scales = 2 ** torch.randint(3, (8, 16)).half()
    return linear, x, scales, *(random_bits(8, 64 * bits) for bits in widths)


@pytest.mark.parametrize("target", ["cpu", *ALL_TARGETS[-2:]])
@pytest.mark.parametrize("widths", [(1, 1), (2, 1), (1, 2, 1), (4, 1), (4, 2)], ids=str)
def test_a_cpu_looks_up_scaled_planes(widths, target):
    check(*scaled_planes(widths, torch.float32), target=target)


@pytest.mark.parametrize("widths", [(2, 1), (4, 1), (4, 2)], ids=str)
def test_avx512_joins_planes_in_one_instruction_and_converts_scales_together(widths):
    loop = avx512_main_loop(*scaled_planes(widths, torch.bfloat16))
    vectors = len(re.findall(r"vfmadd\w+ps", loop))
    assert loop.count("vpternlogd") == vectors > 0
    assert not re.search(r"vps[lr]lw|vpinsrw", loop)
    # A row of a tile is 16 vectors, and longer codes leave registers for only two rows.
    assert vectors == 16 * (4 if sum(widths) <= 4 else 2)
