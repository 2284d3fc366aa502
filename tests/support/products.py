"""The error bounds of a fused product, and its main loop."""

import re

import fly_torch
import torch
import torch.nn.functional as F

from support.targets import place, run

BOUNDS = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-17}


def assert_within_bound(actual, exact, *rounded_to):
    """`rounded_to` are the types that the decode rounds to on the way."""
    assert actual.shape == exact.shape
    error = (actual.cpu().double() - exact.cpu()).norm() / exact.cpu().norm()
    assert error < max(BOUNDS[dtype] for dtype in (actual.dtype, *rounded_to))


def check_linear(decode, parts, m, target, dtype=None, bias=False, **options):
    """Asserts that one kernel of ours computes the product, within its bound."""
    weight = decode(*place(parts, target)).cpu()
    dtype = dtype or weight.dtype
    x = torch.randn(m, weight.shape[1]).to(dtype)
    offset = torch.randn(weight.shape[0]).to(dtype) if bias else None

    def linear(x, offset, *parts):
        return F.linear(x, decode(*parts).to(dtype), offset)

    actual = run(linear, x, offset, *parts, target=target, **options)
    assert actual.dtype == dtype
    exact = F.linear(x.double(), weight.to(dtype).double(), offset.double() if bias else None)
    assert_within_bound(actual, exact, weight.dtype)


def experts(x, ids, blocks, exponents, bias):
    """Each token is multiplied by the experts that it chose, as in gpt-oss."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    chosen = ids.flatten()
    weights = convert_moe_packed_tensors(blocks[chosen], exponents[chosen], dtype=x.dtype)
    return torch.bmm(x[:, None], weights) + bias


def avx512_main_loop(function, *args):
    (kernel,) = fly_torch.explain(function, *args, target="x86-64-v4").kernels
    return max(re.split(r"(?m)^\.LBB", kernel.asm), key=lambda it: it.count("vfmadd"))
