"""Products of quantised activations, in a user's own code and by `activations=`."""

import re

import pytest
import torch
import torch.nn.functional as F
from fly_torch._formats import decode
from fly_torch._tools.workloads import fp8, make_narrow, w4a8, w8a8
from support.formats import random_parts
from support.narrow import MODES, exact_linear, run_seeing_code
from support.products import assert_within_bound
from support.targets import AMX, DOT_LEVELS, GPU, HIP, assert_same_bits, chip_of, random_bits

pytestmark = pytest.mark.sampled
ops = torch.ops.fly
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GPUS = ["sm_80", "sm_89", "sm_90", "gfx942", "gfx950", "gfx1100", "gfx1201"]
TARGETS = ["cpu", *GPUS, GPU, HIP]
FP8_INSTRUCTIONS = {
    "sm_89": r"mma\.sync\S*m16n8k32\S*f32\.e\dm\d",
    "sm_90": r"mma\S*k32\S*f32\.e\dm\d",
    "gfx942": "v_mfma_f32_16x16x32_[fb][pf]8",
    "gfx950": "v_mfma_(scale_)?f32_16x16x128_f8f6f4",
    "gfx1201": "v_wmma_f32_16x16x16_[fb][pf]8",
}
INTEGER_DOTS = r"vpdpbusd|vpmaddubsw|[su]dot|[su]mmla|mma\S*k32\S*s32|mfma_i32|wmma_i32|v_dot4"


def uses_fp8(listings, target):
    return re.search(FP8_INSTRUCTIONS.get(chip_of(target).partition(":")[0], ""), "".join(listings))


def check_linear(format, mode, rows, target, dtype=torch.bfloat16, n=40, k=1024):
    x, bias = (torch.randn(rows, k) * torch.rand(rows, 1)).to(dtype), torch.randn(n).to(dtype)
    # Its quantiser makes groups of 128.
    parts = (
        ops.quantize(torch.randn(n, k).to(dtype), format)
        if format == "int4"
        else random_parts(format, n, k, tame=True)
    )
    weight = decode(format, parts, (n, k))

    def linear(x, bias, parts):
        return ops.linear(x, parts, format, bias, (n, k), mode)

    actual, listings = run_seeing_code(linear, x, bias, parts, target=target)
    assert_within_bound(actual, exact_linear(x, weight.to(dtype), mode) + bias, weight.dtype)
    return listings


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 32, 70])
@pytest.mark.parametrize("function", [w8a8, w4a8, fp8], ids=lambda each: each.__name__)
def test_a_users_own_quantiser_is_at_most_one_more_kernel(function, rows, target):
    args = torch.randn(rows, 512).bfloat16(), *make_narrow(function, 48, 512, "cpu")
    actual, listings = run_seeing_code(function, *args, target=target)
    assert len(listings) <= 2
    if function is fp8:
        x, weight, scales = args
        assert_within_bound(actual, exact_linear(x, weight.float() * scales[:, None], "fp8"))
        assert uses_fp8(listings, target)
    else:
        assert_same_bits(actual, function(*args))
        assert re.search(INTEGER_DOTS, "".join(listings))


@pytest.mark.parametrize("target", ["sm_90:splits=1:panel=256", GPU])
@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_the_widest_panel_is_promoted_in_halves(mode, target):
    listings = check_linear("int4", mode, 200, target, n=136, k=512)
    assert target == "cuda" or set(re.findall(r"m64n(\d+)", "".join(listings))) == {"128"}


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", GPU])
@pytest.mark.parametrize("rows", [1, 32])
def test_a_norm_and_products_that_share_it_join_the_quantiser(rows, target):
    def block(x, gain, gate, up, scales):
        x = x.float()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        return F.silu(w8a8(x, gate, scales)) * w8a8(x, up, scales)

    weights = [random_bits(48, 512, dtype=torch.int8) for _ in range(2)]
    args = torch.randn(rows, 512).bfloat16(), torch.rand(512), *weights, torch.rand(48) / 512
    actual, listings = run_seeing_code(block, *args, target=target)
    assert len(listings) <= (1 if rows == 1 else 2)
    # The norm's last bit may move a code by one.
    assert_within_bound(actual, block(*args).double(), torch.bfloat16)


@pytest.mark.parametrize("target", ["cpu", *FP8_INSTRUCTIONS, GPU, HIP])
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)], ids=str)
def test_every_code_of_a_float8_keeps_its_value(types, target):
    """CDNA3 has -0, NaN and the largest values elsewhere than OCP's types do."""

    def product(x, weight, one):
        return torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.float32)

    def matrix_of(dtype):
        return F.pad(torch.arange(256).to(torch.uint8)[:, None], (0, 127)).view(dtype)

    x, weight = map(matrix_of, types)
    actual, listings = run_seeing_code(product, x, weight, torch.ones(()), target=target)
    exact = x.float()[:, :1] * weight.float()[:, 0]
    torch.testing.assert_close(actual, exact, rtol=0, atol=0, equal_nan=True)
    # FNUZ has no infinities.
    assert uses_fp8(listings, target) or (E5M2 in types and "gfx942" in chip_of(target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int4", torch.float32),
        ("mxfp4", torch.bfloat16),
        ("fly.fp8", torch.float16),
        ("gguf_q4_k", torch.bfloat16),
        ("nf4", torch.float16),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_means_the_same_on_every_chip(mode, format, dtype, rows, target):
    check_linear(format, mode, rows, target, dtype)


@pytest.mark.parametrize("target", DOT_LEVELS)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(
    "format",
    ["int4", "int8", "fly.int3", "mxfp4", "mxfp6_e2m3", "nvfp4", "fly.torchao_int4"]
    + [
        f"gguf_{each}"
        for each in ("q4_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs")
    ],
)
def test_a_cpu_finds_the_integers_in_a_format(format, rows, target):
    assert re.search(INTEGER_DOTS, "".join(check_linear(format, "int8", rows, target)))


@pytest.mark.parametrize("target", [AMX])
@pytest.mark.parametrize("format", ["int4", "gguf_q4_0", "gguf_q4_k", "gguf_q8_0"])
def test_amx_takes_groups_of_32_or_more(format, target):
    assert "tdpb" in "".join(check_linear(format, "int8", 150, target, n=100))


@pytest.mark.parametrize("target", [*GPUS, GPU, HIP])
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_a_gpu_takes_groups_of_128_on_its_narrow_instructions(mode, rows, target):
    code = "".join(check_linear("int4", mode, rows, target))
    assert re.search(INTEGER_DOTS, code) if mode == "int8" else uses_fp8([code], target)


@pytest.mark.parametrize("target", ["sm_90", "gfx942", GPU])
@pytest.mark.parametrize("rows", [1, 20])
def test_short_groups_of_float32_stay_off_the_matrix_unit(rows, target):
    code = "".join(check_linear("gguf_q4_0", "int8", rows, target, torch.float32))
    assert re.search("dp4a|v_dot4", code)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize(
    ("mode", "blgp"), [("mxfp8", ""), ("mxfp6", "blgp:2"), ("mxfp4", "blgp:4")]
)
@pytest.mark.parametrize(
    ("format", "cbsz"),
    [
        ("mxfp8_e4m3", ""),
        ("mxfp8_e5m2", "cbsz:1"),
        ("mxfp6_e2m3", "cbsz:2"),
        ("mxfp6_e3m2", "cbsz:3"),
        ("mxfp4", "cbsz:4"),
    ],
)
def test_cdna4_applies_the_scales_of_both_operands(format, cbsz, mode, blgp, rows):
    code = "".join(check_linear(format, mode, rows, "gfx950"))
    assert re.search(f"v_mfma_scale_f32_16x16x128_f8f6f4.*{cbsz}.*{blgp}", code)


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx950", GPU])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("mode", MODES)
def test_a_depth_that_fits_no_tile(mode, rows, target):
    check_linear(
        "fly.fp8" if "fp" in mode else "fly.int3",
        mode,
        rows,
        target,
        n=33,
        k=200 if "fp" in mode else 384,
    )


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", GPU, HIP])
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("mode", ["int8", "fp8", "mxfp4"])
def test_experts(mode, tokens, target):
    parts = ops.quantize(torch.randn(4, 48, 512).bfloat16(), "int4")
    x, ids = torch.randn(tokens, 512).bfloat16(), torch.randint(4, (tokens, 2))
    bias = torch.randn(4, 48).bfloat16()

    def experts(x, ids, bias, parts):
        return ops.moe_linear(x, parts, "int4", ids, bias, None, mode)

    actual, listings = run_seeing_code(experts, x, ids, bias, parts, target=target)
    every = exact_linear(x, ops.dequantize(parts, "int4", x.dtype), mode) + bias[:, None]
    assert_within_bound(actual, every[ids, torch.arange(tokens)[:, None]])
    assert mode != "int8" or re.search(INTEGER_DOTS, "".join(listings))


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx950", GPU])
@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("mode", MODES)
def test_a_row_of_zeros_or_with_no_number_stays_by_itself(mode, rows, target):
    parts, x = ops.quantize(torch.randn(32, 512), "mxfp4"), torch.randn(rows, 512).bfloat16()
    x[0], x[1, 5], x[2, 300] = 0, torch.nan, torch.inf
    linear = lambda x, parts: ops.linear(x, parts, "mxfp4", activations=mode)  # noqa: E731
    actual, _ = run_seeing_code(linear, x, parts, target=target)
    assert not actual[0].any() and not actual[1:3].isfinite().any()
    weight = ops.dequantize(parts, "mxfp4", x.dtype)
    assert_within_bound(actual[3:], exact_linear(x[3:], weight, mode))
