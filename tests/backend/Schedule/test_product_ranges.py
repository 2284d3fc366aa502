"""A product keeps its error bound, row by row, wherever eager's own product does."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _formats
from support.products import BOUNDS
from support.targets import ALL_TARGETS, DEVICES, MAIN_TARGETS, place, run

pytestmark = pytest.mark.sampled
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TARGETS = [*MAIN_TARGETS, "gfx950", *ALL_TARGETS[-2:]]


def assert_each_row_within_bound(actual, x, weight):
    exact = F.linear(x.double(), weight.double())
    assert exact.to(x.dtype).isfinite().all(), "the case is outside the result's range"
    errors = (actual.cpu().double() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < BOUNDS[x.dtype], errors


def check_format(format, x, weight, target):
    parts = torch.ops.fly.quantize(weight.to(x.dtype), format)

    def decode(*parts):
        return _formats.decode(format, parts, weight.shape).to(x.dtype)

    actual = run(lambda x, *parts: F.linear(x, decode(*parts)), x, *parts, target=target)
    assert_each_row_within_bound(actual, x, decode(*place(parts, target)).cpu())


# The sizes of the activations, and of the weights.
RANGES = {
    "a group's sum overflows": ("int8", F32, 1e36, 1e-4),
    "large codes overflow": ("mxfp8_e5m2", BF16, 1e34, 1e-4),
    "a group's sum underflows": ("nf4", F32, 1e-41, 1e30),
    "huge weights": ("int4", BF16, 1e-30, 1e36),
    "huge weights from a code book": ("nf4", BF16, 1e-30, 1e36),
    "subnormal float16 weights": ("nf4", F16, 1e3, 1e-6),
    "subnormal float16 weights with a power of two as scale": ("mxfp4", F16, 1e3, 1e-7),
    "subnormal float16 weights of six bits": ("mxfp6_e2m3", F16, 1e3, 2e-7),
    "subnormal float16 weights of eight bits": ("mxfp8_e4m3", F16, 1e3, 2e-7),
    "subnormal bfloat16 weights": ("nf4", BF16, 1e30, 1e-39),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", RANGES)
def test_huge_and_tiny_operands(case, target):
    format, dtype, activations, weights = RANGES[case]
    x = (torch.randn(1, 256).double() * activations).to(dtype)
    check_format(format, x, torch.randn(256, 256).double() * weights, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(("activations", "weights"), [(1e30, 1e-37), (1e30, 1e-39), (1e-30, 1e36)])
def test_a_float32_scale_for_the_whole_weight(activations, weights, rows, target):
    x = (torch.randn(rows, 256).double() * activations).to(BF16)
    check_format("nvfp4", x, torch.randn(256, 256).double() * weights, target)


@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942", "gfx1201"])
@pytest.mark.parametrize("phases", ["splits=1", "splits=2", "streams=3"])
@pytest.mark.parametrize("format", ["nf4", "nvfp4"])
def test_sums_are_redone_in_phases_too(format, phases, chip):
    x, weight = torch.randn(32, 512) * 1e30, torch.randn(256, 512).double() * 1e-39
    check_format(format, x.to(BF16), weight, f"{chip}:{phases}")


@pytest.mark.parametrize("target", TARGETS)
def test_rows_of_very_different_sizes_keep_the_bound_each(target):
    sizes = torch.tensor([1e-30, 1.0, 1e30])[:, None]
    check_format("int4", (torch.randn(3, 256) * sizes).to(BF16), torch.randn(256, 256), target)


@pytest.mark.parametrize("target", TARGETS)
def test_huge_activations_may_meet_just_the_groups_that_are_subnormal(target):
    x, weight = torch.randn(1, 256) * 1e-3, torch.randn(256, 256) * 1e-3
    x[:, 64:128] *= 1e7
    weight[:, 64:128] *= 1e-3
    check_format("nf4", x.half(), weight, target)


def check_equal_terms(dtype, m, k, target):
    """Their roundings all go one way."""
    codes, scale = torch.full((2, k), 77, dtype=torch.int8), torch.full((2, 1), 3e-4, dtype=dtype)
    x = torch.full((m, k), 0.1, dtype=dtype)
    actual = run(lambda x, *parts: F.linear(x, torch.mul(*parts)), x, codes, scale, target=target)
    assert_each_row_within_bound(actual, x, codes * scale)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("m", "k"), [(8, 16384), (1, 1 << 19), (2, 16391)])
def test_a_long_sum(m, k, target):
    check_equal_terms(F32, m, k, target)


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize(("dtype", "m"), [(F16, 1), (F16, 64), (BF16, 16)])
def test_a_very_long_sum_of_halves(dtype, m, target):
    """Tensor cores cut each sum short, which the simulator does not model."""
    check_equal_terms(dtype, m, 1 << 21, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_what_is_not_finite_stays_in_its_own_outputs(target):
    codes, scale = torch.randint(1, 8, (16, 256), dtype=torch.int8), torch.rand(16, 1).to(BF16)
    x = torch.randn(2, 256).to(BF16)
    x[1, 7], scale[3] = torch.nan, torch.inf
    actual = run(lambda x, *parts: F.linear(x, torch.mul(*parts)), x, codes, scale, target=target)
    assert torch.equal(actual.isfinite().cpu(), F.linear(x, codes * scale).isfinite())


def test_the_direct_op_keeps_the_bound_too():
    x, parts = (
        torch.randn(1, 256) * 1e36,
        torch.ops.fly.quantize(torch.randn(256, 256) * 1e-4, "int8"),
    )
    layer = fly_torch.PackedLinear(parts, "int8")
    assert_each_row_within_bound(layer(x), x, layer.weight)
