"""With one or two rows of activations, NVIDIA's lanes multiply bare codes and scale the sums."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.planes import planes
from support.products import BOUNDS
from support.targets import GPU, random_bits, run

pytestmark = pytest.mark.sampled
NVIDIA, BF16 = ["sm_80", "sm_90", GPU], torch.bfloat16
FORMS = {
    "less an offset": lambda codes, scale, offset: codes * scale - offset,
    "plus an offset": lambda codes, scale, offset: offset + scale * codes,
    "signed": lambda codes, scale, offset: (codes - 8) * scale + offset,
    "no offset": lambda codes, scale, _: (codes - 8) * scale,
    "from an offset": lambda codes, scale, offset: offset - codes * scale,
    "counting down": lambda codes, scale, offset: (15 - codes) * scale - offset,
}


def weight_of(form, packed, scale, offset):
    codes = planes(packed, 4, 1).int().unflatten(1, (scale.shape[1], -1))
    return (
        FORMS[form](codes, scale[..., None].float(), offset[..., None].float()).flatten(1).to(BF16)
    )


def product(form, x, *parts, target):
    """Ours, and the exact one."""
    actual = run(lambda x, *own: F.linear(x, weight_of(form, *own)), x, *parts, target=target)
    return actual.cpu().double(), F.linear(x.double(), weight_of(form, *parts).double())


def assert_within_bound(actual, exact):
    assert (actual - exact).norm() < BOUNDS[BF16] * exact.norm()


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("group", "depth"), [(8, 512), (16, 1040), (32, 4096), (128, 384)])
@pytest.mark.parametrize("rows", [1, 2])
def test_whole_numbers_give_the_exact_sums(rows, group, depth, dtype, form, target):
    packed = random_bits(40, depth // 2)
    scale, offset = (torch.randint(-it, it, (40, depth // group)).to(dtype) for it in (4, 64))
    x = torch.randint(-1, 2, (rows, depth)).to(BF16)
    actual, exact = product(form, x, packed, scale, offset, target=target)
    assert torch.equal(actual.to(BF16), exact.to(BF16))


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("form", ["less an offset", "no offset"])
@pytest.mark.parametrize(
    ("activations", "weights"), [(1, 1), (1e37, 1e-6), (1e-39, 1e25), (1e30, 1e-40), (1e-30, 1e36)]
)
def test_huge_and_tiny_operands(activations, weights, form, target):
    scale, offset = ((torch.rand(256, 8).double() * weights * it).float() for it in (1, 15))
    x = (torch.randn(1, 256).double() * activations).to(BF16)
    assert_within_bound(*product(form, x, random_bits(256, 128), scale, offset, target=target))


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("code", [0, 7, 15])
def test_a_huge_activation_that_meets_only_zeros_adds_no_error(code, target):
    packed, scale = random_bits(256, 128), torch.rand(256, 8).half().float()
    packed[:, 20] = code * 17
    x = torch.randn(1, 256).to(BF16)
    x[0, 40] = 1e20
    assert_within_bound(*product("less an offset", x, packed, scale, scale * code, target=target))


@pytest.mark.parametrize("target", NVIDIA)
def test_what_is_not_finite_stays_in_its_own_outputs(target):
    scale, offset = torch.rand(2, 32, 8)
    scale[3, 1], scale[4, 2], offset[5, 0], scale[6], scale[7, 7] = torch.inf, 1e38, torch.nan, 0, 0
    x = torch.full((1, 256), 1e-10, dtype=BF16)
    actual, exact = product("less an offset", x, random_bits(32, 128), scale, offset, target=target)
    assert torch.equal(actual.isfinite(), exact.isfinite()) and actual.isfinite().sum() == 29


@pytest.mark.parametrize("target", NVIDIA)
def test_two_products_of_different_forms_share_their_activations(target):
    def gated(x, packed, other, scale, offset):
        gate = F.linear(x, weight_of("less an offset", packed, scale, offset))
        return gate - F.linear(x, weight_of("no offset", other, offset, scale))

    scale, offset = torch.randint(-2, 3, (2, 48, 16)).float()
    args = torch.randint(-1, 2, (1, 512)).to(BF16), *random_bits(2, 48, 256), scale, offset
    assert torch.equal(run(gated, *args, target=target).cpu(), gated(*args))


@pytest.mark.parametrize("target", NVIDIA)
def test_the_runs_of_a_tile_need_not_be_alike(target):
    def linear(x, packed, scale):
        codes = planes(packed, 4, 1).float()
        own = scale.repeat_interleave(32, 1)
        is_first = torch.arange(x.shape[1], device=x.device) % 64 < 32
        return F.linear(x, torch.where(is_first, codes * own - own, own - codes.square()).to(BF16))

    args = torch.randint(-1, 2, (1, 4096)).to(BF16), random_bits(32, 2048)
    args += (torch.randint(-4, 4, (32, 128)).float(),)
    assert torch.equal(run(linear, *args, target=target).cpu(), linear(*args))


@pytest.mark.parametrize(("rows", "is_scaled"), [(1, True), (2, True), (3, False)])
def test_only_few_rows_leave_their_weights_unrounded(rows, is_scaled):
    args = torch.ones(rows, 4096, dtype=BF16), random_bits(4096, 2048), *torch.rand(2, 4096, 128)
    (kernel,) = fly_torch.explain(
        lambda x, *parts: F.linear(x, weight_of("less an offset", *parts)), *args, target="sm_90"
    ).kernels
    roundings, steps = (kernel.asm.count(it) for it in ("cvt.rn.bf16x2.f32", "mma.sync"))
    assert (roundings < steps) == is_scaled
