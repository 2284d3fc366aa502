"""What surrounds the products of experts: the choice among them, and their weighted sum."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._frontend.translate import reduction
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound
from support.targets import GPU, MAIN_TARGETS, assert_same_bits, needs_gpu, run

pytestmark = pytest.mark.sampled
make, decode = WORKLOADS["int4"]
DEPTH = 128


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(reduction, "_TOPK_DEVICES", ("cpu", "cuda"))


def choosing(k):
    """With activations of zero, the scores are the offsets."""

    def function(x, parts, offsets):
        return tuple((F.linear(x, decode(*parts).to(x.dtype)) + offsets).topk(k))

    return function


def scores_with_ties(experts, dtype):
    scores = torch.randint(-6, 7, (5, experts)).to(dtype) / 4
    scores[1] = -scores[1].abs() - 1
    scores[2, [3, 7, 9]] = torch.tensor([torch.inf, torch.nan, -torch.inf], dtype=dtype)
    scores[3] = -torch.inf
    return torch.zeros(5, DEPTH, dtype=dtype), make(experts, DEPTH, "cpu"), scores


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("target", ["sm_90", "gfx942", GPU])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("k", "experts"), [(2, 10), (4, 32), (8, 160)])
def test_the_largest_scores_come_first_and_of_equal_ones_the_earlier(k, experts, dtype, target):
    args = scores_with_ties(experts, dtype)
    expected = [each[:, :k] for each in args[-1].sort(descending=True, stable=True)]
    assert_same_bits(run(choosing(k), *args, target=target, kernels=2), expected)


@needs_gpu
def test_a_gpu_chooses_the_same_experts_in_eager():
    args = scores_with_ties(32, torch.bfloat16)
    _, chosen = run(choosing(4), *args, target="cuda", kernels=2)
    assert_same_bits(chosen.sort().values, args[-1].cuda().topk(4).indices.sort().values)


def test_a_cpu_keeps_its_own_way_with_ties():
    report = fly_torch.explain(choosing(4), *scores_with_ties(32, torch.bfloat16))
    assert [each.op for each in report.fallbacks] == ["aten.topk.default"]


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_choice_that_follows_no_product_stays_torchs():
    report = fly_torch.explain(lambda scores: scores.topk(4), torch.randn(3, 32))
    assert not report.kernels


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_weighted_sum_and_the_residual_are_one_launch(tokens, target):
    def function(x, parts, ids, shares):
        results = torch.ops.fly.moe_linear(x, parts, "int4", ids)
        return x + (results * shares[..., None]).sum(-2)

    parts = torch.ops.fly.quantize(torch.randn(6, DEPTH, DEPTH).bfloat16(), "int4")
    x, shares = torch.randn(tokens, DEPTH).bfloat16(), torch.rand(tokens, 3).bfloat16()
    ids = torch.randint(6, (tokens, 3))
    weights = torch.ops.fly.dequantize(parts, "int4", torch.bfloat16).double()[ids]
    exact = x + torch.einsum("tk,tenk,te->tn", x.double(), weights, shares.double())
    assert_within_bound(run(function, x, parts, ids, shares, target=target, kernels=2), exact)
