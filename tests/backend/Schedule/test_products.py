"""Fused products against float64: formats, shapes, types and schedules."""

import os
import platform
import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._frontend import tuning
from fly_torch._tools.workloads import WORKLOADS
from support.layouts import LAYOUTS, int8, random_layout, scales
from support.products import assert_within_bound, check_linear, experts
from support.simulator import simulate
from support.targets import ALL_TARGETS, AMD_CHIPS, MAIN_TARGETS, random_bits, run

pytestmark = pytest.mark.sampled
MATRIX_UNITS = [*MAIN_TARGETS, "gfx950", "gfx1100", "gfx1201"]


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("m", [1, 11])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, m, target):
    make, decode = WORKLOADS[name]
    check_linear(decode, make(256 if m == 1 else 40, 1280, "cpu"), m, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, target):
    make, decode = LAYOUTS[name]
    check_linear(decode, make(72, 640, "cpu"), 5, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", [*WORKLOADS, *LAYOUTS])
def test_each_weight_is_the_decodes_own(name, target):
    """With one activation of 1 in each column, no sum can hide a wrong code."""
    make, decode = (WORKLOADS | LAYOUTS)[name]
    parts = make(16, 1280, "cpu")
    chosen = torch.cat([torch.arange(40), torch.randint(1280, (24,))])
    weight = decode(*parts)
    x = F.one_hot(chosen, 1280).to(weight.dtype)
    actual = run(lambda x, *parts: F.linear(x, decode(*parts)), x, *parts, target=target)
    # A fused multiply-add may move a weight to the next value.
    rtol = torch.finfo(weight.dtype).eps if name == "q4_k" else 0
    torch.testing.assert_close(actual.cpu(), weight[:, chosen].t(), rtol=rtol, atol=0)


@pytest.mark.parametrize("target", MATRIX_UNITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dtype(dtype, target):
    make, decode = WORKLOADS["int4"]
    check_linear(decode, make(35, 384, "cpu"), 19, target, dtype, bias=True)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_float32_decode_keeps_its_precision(target):
    parts = random_bits(50, 1056, dtype=torch.int8), scales(50, 1, dtype=torch.float32)
    check_linear(lambda codes, scale: codes * scale, parts, 6, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (300, 1, 64),
        (3, 90, 1),
        (3, 91, 5),
        (2, 131, 37),
        (33, 9, 1001),
        (64, 130, 272),
        (7, 40, 17),
    ],
)
def test_odd_sizes(m, n, k, target):
    m = min(m, 64) if target != "cuda" else min(m, 256)
    check_linear(int8, (random_bits(n, k, dtype=torch.int8), scales(n, 1)), m, target, bias=True)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_depth_of_2880(target):
    make, decode = WORKLOADS["mxfp4"]
    check_linear(decode, make(45, 2880, "cpu"), 6, target)


@pytest.mark.parametrize("target", MAIN_TARGETS[1:])
@pytest.mark.parametrize("m", [40, 130])
def test_large_batches_on_matrix_units(m, target):
    make, decode = WORKLOADS["mxfp4"]
    check_linear(decode, make(150, 256, "cpu"), m, target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", ["mxfp4", "int4", "ternary"])
def test_symbolic_sizes(name, target):
    make, decode = WORKLOADS[name]
    check_linear(decode, make(43, 768, "cpu"), 7, target, bias=True, dynamic=True)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_strided_and_unaligned_operands(target):
    codes, scale = random_bits(70, 331, dtype=torch.int8)[::2, 3:323], scales(35, 1)
    x = torch.randn(321, 20).bfloat16()[1:, ::2].t()
    actual = run(lambda x, *parts: x @ int8(*parts).t(), x, codes, scale, target=target)
    assert_within_bound(actual, x.double() @ int8(codes, scale).double().t())


@pytest.mark.parametrize("target", MATRIX_UNITS[1:])
@pytest.mark.parametrize("m", [3, 16, 70])
def test_schedules_other_than_the_default(m, target, monkeypatch):
    make, decode = WORKLOADS["int4"]
    parts = make(150, 640, "cpu")
    for variant in range(1, 400, 23 if target == "cuda" else 131):
        monkeypatch.setattr(
            tuning, "scheduled", lambda call, searches, v=variant: tuning.with_variant(call, v)
        )
        check_linear(decode, parts, m, target, torch.float16 if variant % 2 else torch.bfloat16)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FLY_TORCH_LAYOUTS", "10"))))
def test_random_layout(seed, target):
    decode, parts = random_layout(seed)
    check_linear(decode, parts, [1, 7, 40][seed % 3], target, bias=seed % 2 == 0)


@pytest.mark.parametrize("chip", ["gfx942", "sm_90"])
def test_wide_indices(chip):
    make, decode = WORKLOADS["int4"]
    x, parts = torch.randn(40, 512).bfloat16(), make(70, 512, "cpu")
    (kernel,) = fly_torch.explain(lambda x, *parts: F.linear(x, decode(*parts)), x, *parts).kernels
    output = torch.empty(40, 70, dtype=x.dtype)
    simulate(
        kernel.mlir.replace(") {", ") attributes {wide} {", 1), chip, [x, *parts], [output], []
    )
    assert_within_bound(output, x.double() @ decode(*parts).double().t())


FORMS = {
    "linear of three dimensions": ((3, 4, 256), lambda x, w, v: F.linear(x, w, v)),
    "linear of a vector": ((256,), lambda x, w, v: F.linear(x, w)),
    "untransposed": ((4, 256), lambda x, w, v: x @ w),
    "weights on the left": ((256, 4), lambda x, w, v: w @ x),
    "a matrix as bias": ((4, 256), lambda x, w, v: torch.addmm(x, x, w.t())),
    "scale, bias and cast": ((2, 3, 256), lambda x, w, v: (F.linear(x, w) * v + v).float()),
    "sized by the weights": ((512,), lambda x, w, v: F.linear(x.view(-1, w.shape[1]), w)),
    "bmm": ((4, 5, 256), lambda x, w, v: torch.bmm(x, w.view(4, 64, 256).mT)),
    "a broadcast batch": ((1, 5, 256), lambda x, w, v: x @ w.view(4, 64, 256).mT),
}


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_form(form, dynamic, target):
    make, decode = WORKLOADS["int4"]
    shape, product = FORMS[form]
    x, vector, parts = torch.randn(shape).bfloat16(), scales(256), make(256, 256, "cpu")

    def function(x, vector, *parts):
        return product(x, decode(*parts), vector)

    actual = run(function, x, vector, *parts, target=target, dynamic=dynamic)
    exact = product(x.double(), decode(*parts).double(), vector.double())
    assert_within_bound(actual, exact, torch.bfloat16)


@pytest.mark.parametrize("target", [*MAIN_TARGETS, *AMD_CHIPS[2:]])
def test_experts_are_gathered_in_the_kernel(target):
    blocks, exponents = (
        part.unflatten(0, (5, 48)) for part in WORKLOADS["mxfp4"].make(240, 320, "cpu")
    )
    x, ids = torch.randn(6, 320).bfloat16(), torch.tensor([[4, 0], [2, 4], [-1, 1]])
    bias = scales(48)
    actual = run(experts, x, ids, blocks, exponents, bias, target=target)
    assert_within_bound(actual, experts(x.double(), ids, blocks, exponents, bias.double()))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")
def test_a_cpu_prefetches_rows_of_any_length_unless_they_are_mostly_gaps():
    def prefetched(k, stride):
        (kernel,) = fly_torch.explain(
            lambda x, codes: x @ codes.float().t(),
            torch.ones(1, k),
            random_bits(64, stride)[:, :k],
            target="x86-64-v4",
        ).kernels
        lines = sorted(int(each or 0) for each in re.findall(r"prefetcht0\t(-?\d*)\(", kernel.asm))
        return [line - lines[0] for line in lines]

    # Each tile of 256 terms asks for its share of a later group of four rows.
    assert prefetched(1024, 1024) == prefetched(8192, 8192) == list(range(0, 1024, 64))
    assert prefetched(256, 1024) == []


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_rows_whose_distance_is_passed_at_launch(target):
    make, decode = WORKLOADS["int4"]
    x, parts = torch.randn(3, 7, 256).bfloat16()[:, -1], make(40, 256, "cpu")
    actual = run(lambda x, *p: F.linear(x, decode(*p)), x, *parts, target=target, dynamic=True)
    assert_within_bound(actual, F.linear(x.double(), decode(*parts).double()))
