"""Products that share a kernel, and products that are spelled as a multiplication and a sum."""

import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._frontend.calls import Call, is_kernel_call
from fly_torch._frontend.rewrite import rewrite_graph
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound
from support.targets import DEVICES, MAIN_TARGETS, assert_same_bits, launches_during, run
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.sampled
make, decode = WORKLOADS["int4"]
make_other, decode_other = WORKLOADS["mxfp4"]
INSTRUCTIONS = [("gfx942", "v_mfma_f32"), ("sm_90", r"wgmma\.mma_async|mma\.sync")]


def gated(x, a, b):
    return F.linear(x, decode(*a)) * F.linear(x, decode(*b))


def exactly(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


@pytest.mark.parametrize(("chip", "instruction"), INSTRUCTIONS)
def test_gate_times_up_is_one_kernel_on_matrix_instructions(chip, instruction):
    x, weights = torch.randn(16, 512).bfloat16(), [make(256, 512, "cpu") for _ in range(2)]
    report = fly_torch.explain(gated, x, *weights, target=chip)
    (kernel,) = report.kernels
    assert not report.fallbacks
    assert kernel.mlir.count("fly.contract") == 1
    assert re.search(instruction, kernel.asm)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_two_formats_with_biases_and_three_dimensions(dynamic, target):
    def function(x, a, b, biases):
        return F.linear(x, decode(*a), biases[0]) * F.linear(x, decode_other(*b), biases[1])

    x, biases = torch.randn(2, 5, 256).bfloat16(), [torch.randn(72).bfloat16() for _ in range(2)]
    a, b = make(72, 256, "cpu"), make_other(72, 256, "cpu")
    actual = run(function, x, a, b, biases, target=target, dynamic=dynamic)
    exact = exactly(x, decode(*a), biases[0]) * exactly(x, decode_other(*b), biases[1])
    assert_within_bound(actual, exact)


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a * b + a,
        lambda a, b: a.relu().square() * b / 3,
        lambda a, b: torch.where(a > b, a - b, 0).float(),
    ],
    ids=["multiply and add", "squared relu", "choice"],
)
def test_an_epilogue_keeps_eagers_roundings(combine):
    """With one activation in each row, the products themselves are exact."""
    x, a, b = torch.eye(128)[::3].bfloat16() * 4, make(40, 128, "cpu"), make(40, 128, "cpu")

    def function(x, a, b):
        return combine(F.linear(x, decode(*a)), F.linear(x, decode(*b)))

    assert_same_bits(run(function, x, a, b), function(x, a, b))


def test_accumulators_are_bounded():
    def total(x, weights):
        first, *others = (F.linear(x, decode(*each)) for each in weights)
        return sum(others, first)

    x, weights = torch.randn(4, 128).bfloat16(), [make(64, 128, "cpu") for _ in range(5)]
    report = fly_torch.explain(total, x, weights)
    epilogues = [rest for each in report.kernels for rest in each.mlir.split("epilogue")[1:]]
    accumulators = [each.split("\n")[1].count("f32") for each in epilogues]
    assert sorted(accumulators) == [1, 4]


def test_products_of_other_activations_stay_apart():
    def function(x, y, a, b):
        return F.linear(x, decode(*a)) * F.linear(y, decode(*b))

    x, y = torch.randn(2, 1, 128).bfloat16()
    a, b = make(256, 128, "cpu"), make(256, 128, "cpu")
    actual = run(function, x.clone(), y.clone(), a, b, kernels=2)
    assert_within_bound(actual, exactly(x, decode(*a)) * exactly(y, decode(*b)))


def test_a_cast_that_inductor_does_for_nothing_is_left_to_it():
    x, a = torch.randn(4, 128).bfloat16(), make(64, 128, "cpu")
    (kernel,) = fly_torch.explain(lambda x, a: F.linear(x, decode(*a)).float().atan(), x, a).kernels
    assert kernel.name.split("_")[-2] == "bfloat16"


@pytest.mark.parametrize("device", DEVICES)
class TestOnDevice:
    @pytest.mark.parametrize("rows", [4, 600])
    def test_training_stores_what_the_backward_pass_needs(self, rows, device):
        def function(x, a, b):
            return F.linear(x, decode(*a).float()) * F.linear(x, decode(*b).float())

        x = torch.randn(rows, 128, device=device, requires_grad=True)
        a, b = make(64, 128, device), make(64, 128, device)
        compiled = torch.compile(function, backend="fly", options={"strict": True})
        compiled(x, a, b)
        actual, launches = launches_during(lambda: compiled(x, a, b))
        expected = function(x, a, b)
        assert launches == 1
        assert_within_bound(actual, expected.double(), torch.bfloat16)
        gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)]
        assert_within_bound(gradients[0], gradients[1].double(), torch.bfloat16)

    def test_each_product_of_a_large_batch_goes_to_the_vendor(self, device):
        def function(x, bias, a, b):
            return F.linear(x, decode(*a).float(), bias) * F.linear(x, decode_other(*b).float())

        x, bias = torch.randn(2, 300, 128, device=device), torch.randn(64, device=device)
        args = x, bias, make(64, 128, device), make_other(64, 128, device)
        report = fly_torch.explain(function, *args)
        assert ["vendor" in each.reason for each in report.fallbacks] == [True]
        assert ["fly.contract" in each.mlir for each in report.kernels] == [False] * 3
        assert_within_bound(torch.compile(function, backend="fly")(*args), function(*args).double())


SPELLINGS = {
    "rows first": lambda x, w: (x[:, None, :] * w).sum(-1),
    "weights first": lambda x, w: (w[:, None] * x[None]).sum(2),
    "terms in the middle": lambda x, w: (x[:, :, None] * w.t()).sum(1, keepdim=True),
    "terms first": lambda x, w: (w.t()[:, None] * x.t()[:, :, None]).sum(0),
    "one row": lambda x, w: (x[0] * w).sum(-1),
    "one row, kept": lambda x, w: (w * x[:1]).sum(-1, keepdim=True),
    "terms in groups": lambda x, w: (x.view(16, 1, -1, 32) * w.view(96, -1, 32)).sum((2, 3)),
    "three dimensions": lambda x, w: (x.view(2, 8, 1, -1) * w).sum(-1),
    "a batch": lambda x, w: (x.view(2, 8, 1, -1) * w.view(2, 1, 48, -1)).sum(-1),
    "expanded": lambda x, w: (x[:, None].expand(-1, 96, -1) * w.expand(16, -1, -1)).sum(-1),
    "in float32": lambda x, w: (x.float()[:, :, None] * w.t().float()[None]).sum(1).to(x.dtype),
    "to float32": lambda x, w: (x[:, None] * w).float().sum(-1),
}


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_multiplication_and_a_sum_are_a_product(spelling, target):
    def function(x, *parts):
        return SPELLINGS[spelling](x, decode(*parts))

    x, parts = torch.randn(16, 256).bfloat16(), make(96, 256, "cpu")
    exact = SPELLINGS[spelling](x.double(), decode(*parts).double())
    assert_within_bound(run(function, x, *parts, target=target), exact, torch.bfloat16)
    if instruction := dict(INSTRUCTIONS).get(target):
        (kernel,) = fly_torch.explain(function, x, *parts, target=target).kernels
        assert "fly.contract" in kernel.mlir
        assert "one row" in spelling or re.search(instruction, kernel.asm)


@pytest.mark.parametrize("rows", [5, 300])
def test_spelled_products_share_a_kernel_for_any_batch(rows):
    def function(x, a, b):
        return (x[:, None] * decode(*a)).sum(-1) + (x[:, None] * decode(*b)).sum(-1)

    x, a, b = torch.randn(rows, 128), make(64, 128, "cpu"), make(64, 128, "cpu")
    actual = run(function, x, a, b, dynamic=True)
    assert_within_bound(actual, exactly(x, decode(*a)) + exactly(x, decode(*b)), torch.bfloat16)


def test_a_sum_inside_a_decode_stays_there():
    def function(x, signs, levels):
        return F.linear(x, (signs * levels).sum(-1))

    x, levels = torch.randn(3, 64), torch.randn(32)
    signs = torch.randint(-1, 2, (96, 64, 32), dtype=torch.int8)
    assert_within_bound(
        run(function, x, signs, levels), function(x.double(), signs, levels.double())
    )


def test_a_product_that_coordinate_descent_tuning_takes_apart_is_ours():
    """Inductor does that on a GPU only, for which fake tensors stand in."""
    from torch._inductor.decomposition import select_decomp_table

    def function(x, codes):
        return torch.mm(x, torch.ops.aten.permute(codes.to(x.dtype), [1, 0]))

    with torch._inductor.config.patch(coordinate_descent_tuning=True), FakeTensorMode():
        x = torch.empty(1, 256, dtype=torch.bfloat16, device="cuda")
        codes = torch.empty(96, 256, dtype=torch.int8, device="cuda")
        graph = make_fx(function, select_decomp_table())(x, codes).graph
    assert torch.ops.aten.mm.default not in [node.target for node in graph.nodes]
    assert not rewrite_graph(graph, strict=True)
    (call,) = (Call.unpack(*node.args) for node in graph.nodes if is_kernel_call(node.target))
    assert call.interface.has_product
