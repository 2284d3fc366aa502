"""Transcendental functions against float64, beside eager."""

import dataclasses
import math

import fly_torch
import pytest
import torch
from fly_torch import _C
from fly_torch._frontend.trace import import_kernel, trace
from support.simulator import simulate
from support.targets import ALL_TARGETS, GPU, MAIN_TARGETS, place, random_bits, run
from support.transcendentals import FUNCTIONS, assert_as_close_as_eager

EDGES = [0.0, 1e-45, 1e-38, 0.25, 0.5, 1.0, 2.0, 3.0, 88.72283, 88.72284, 103.97, 128.0, 149.5]
EDGES += [2.0**24, 1e38, math.inf, math.nan]


def inputs(dtype, count=1 << 14):
    if dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    edges = torch.tensor(EDGES)
    # The last is the float32 that is nearest to a multiple of pi / 2.
    turns = torch.cat([torch.arange(1, 64) * (math.pi / 2), torch.tensor([16367173 * 2.0**72])])
    spread = [torch.randn(count) * scale for scale in (0.3, 3, 40)]
    values = torch.cat([edges, -edges, turns, *spread, random_bits(count, dtype=dtype)])
    return values[: len(values) // 64 * 64]


def check(functions, *values, target):
    """The values arrive as bits, which makes the functions a part of a decode."""
    dtype = values[0].dtype

    def decode(*bits):
        return [each(*(part.view(dtype) for part in bits)) for each in functions.values()]

    bits = [each.view(getattr(torch, f"int{dtype.itemsize * 8}")) for each in values]
    results = run(decode, *bits, target=target)
    # oneDNN's GELU, unlike PyTorch's own, takes infinity to NaN.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        for (name, function), result in zip(functions.items(), results, strict=True):
            exact = function(*(each.double() for each in values))
            assert_as_close_as_eager(result, function(*place(values, target)), exact, name)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_float32(target):
    check(FUNCTIONS, inputs(torch.float32), target=target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(dtype):
    check(FUNCTIONS, inputs(dtype), target="cpu")


@pytest.mark.long
@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_target(dtype, target):
    check(FUNCTIONS, inputs(dtype, 1 << 19), target=target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_powers(dtype):
    edges = torch.tensor(EDGES + [-each for each in EDGES[1:-1]] + [-0.0] * 16)
    base, exponent = (each.flatten() for each in torch.meshgrid(edges, edges, indexing="ij"))
    base = torch.cat([base, torch.randn(4096) * 4, 1 + torch.randn(4096) / 1e4]).to(dtype)
    exponent = torch.cat([exponent, torch.randn(4096).mul(8).round() / 2, torch.randn(4096) * 1e5])
    powers = {n: lambda x, _, n=n: x**n for n in (3, 5, 0.5, -0.5, -1, 1.75)}
    powers |= {"tensor": torch.pow, "of 2": lambda _, y: 2**y, "of 100": lambda _, y: 100**y}
    check(powers, base, exponent.to(dtype), target="cpu")


def test_a_function_of_a_byte_is_worked_out_while_compiling():
    def function(codes):
        return torch.tanh((codes & 15) * 0.25).sqrt()

    codes = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(run(function, codes), function(codes))
    assert "f64" not in fly_torch.explain(function, codes, target="sm_90").kernels[0].asm


def test_float64_is_left_to_inductor():
    report = fly_torch.explain(lambda a: (a >> 1).double().exp(), random_bits(64))
    assert [each.reason for each in report.fallbacks] == ["exp of float64 is not supported"]


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["sm_90", "gfx942", GPU])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu_tanh"])
def test_a_gpus_own_approximations_keep_the_bound_in_an_epilogue(name, dtype, target):
    def function(x, codes, bias):
        return FUNCTIONS[name](x @ codes.to(dtype).t() + bias)[0]

    def simulate_as_on_a_gpu(call):
        outputs, moved = call.allocate_outputs(), _C.on_device(call.description, "cuda:0", [])
        mlir, numbers = import_kernel(dataclasses.replace(call, description=moved), target)
        assert "math.exp2" in mlir
        simulate(mlir, target, call.tensors, outputs, numbers)
        return outputs

    values = inputs(dtype) + 0
    args = torch.zeros(1, 64, dtype=dtype), torch.ones(len(values), 64, dtype=torch.int8), values
    if target == "cuda":
        result = run(function, *args, target=target)
    else:
        result, fallbacks = trace(function, args, simulate_as_on_a_gpu)
        assert not fallbacks
    eager, exact = FUNCTIONS[name](place(values, target)), FUNCTIONS[name](values.double())
    assert_as_close_as_eager(result, eager, exact, name)
