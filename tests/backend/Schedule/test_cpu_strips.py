"""A CPU's products of weights whose rows lie side by side, as those of a backward pass do."""

import re

import pytest
import torch
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound, avx512_main_loop
from support.targets import ALL_TARGETS, check, random_bits, run

pytestmark = pytest.mark.sampled
CPUS = ["cpu", *ALL_TARGETS[-3:]]


def backward(decode):
    return lambda x, *parts: x @ decode(*parts).to(x.dtype)


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("batch", "depth"), [(1, 64), (11, 131)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_any_workload(name, batch, depth, dtype, target):
    make, decode = WORKLOADS[name]
    x, parts = torch.randn(batch, depth).to(dtype), make(depth, 768, "cpu")
    actual, weight = run(backward(decode), x, *parts, target=target), decode(*parts)
    assert_within_bound(actual, x.double() @ weight.to(dtype).double(), weight.dtype)


@pytest.mark.parametrize("target", CPUS)
def test_two_accumulators_and_an_epilogue_are_exact_where_the_sums_are(target):
    def gated(x, gate, up, bias):
        return (x @ gate.float() + bias) * (x @ (up >> 4).float())

    x, bias = torch.randint(-2, 3, (5, 70)).float(), torch.randint(9, (96,)).float()
    check(gated, x, random_bits(70, 96), random_bits(70, 96), bias, target=target)


@pytest.mark.parametrize("size", [2.0**-120, 2.0**100])
def test_tiny_and_huge_activations(size):
    make, decode = WORKLOADS["int4"]
    x, parts = (torch.randn(3, 96) * size).bfloat16(), make(96, 256, "cpu")
    assert_within_bound(run(backward(decode), x, *parts), x.double() @ decode(*parts).double())


def test_a_deep_sum_whose_roundings_all_go_one_way():
    x, codes = torch.full((1, 1 << 16), 0.1), torch.full((1 << 16, 256), 3, dtype=torch.uint8)
    actual = run(lambda x, codes: x @ codes.float(), x, codes)
    assert_within_bound(actual, x.double() @ codes.double())


def test_codes_are_read_a_vector_at_a_time():
    make, decode = WORKLOADS["int4"]
    args = torch.ones(8, 512).bfloat16(), *make(512, 512, "cpu")
    loop = avx512_main_loop(backward(decode), *args)
    assert len(re.findall(r"(?m)^\t[a-z]", loop)) < 4 * len(re.findall(r"vfmadd.*zmm", loop))
