"""Real decoders, unchanged: one kernel each, no fallback, and eager's bits."""

import gguf
import pytest
import torch
from fly_torch._tools.workloads import WORKLOADS
from support.targets import ALL_TARGETS, MAIN_TARGETS, check, random_bits

pytestmark = pytest.mark.sampled
GGUF_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS BF16".split()  # noqa: SIM905


def scrambled(parts):
    """Any bits at all: scales that are subnormal, infinite or NaN."""
    return [random_bits(*part.shape, dtype=part.dtype) for part in parts]


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, target):
    make, decode = WORKLOADS[name]
    parts = make(37, 1024, "cpu")
    both = [
        torch.cat(pair) if pair[0].ndim > 1 else pair[0]
        for pair in zip(parts, scrambled(parts), strict=True)
    ]
    check(decode, *both, target=target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_with_symbolic_sizes(name, target):
    make, decode = WORKLOADS[name]
    check(decode, *make(5, 768, "cpu"), target=target, dynamic=True)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_transformers_mxfp4(dtype, target):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def decode(blocks, scales):
        return convert_moe_packed_tensors(blocks, scales, dtype=dtype)

    check(decode, random_bits(2, 40, 3, 16), random_bits(2, 40, 3), target=target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_diffusers_gguf(name, target):
    from diffusers.quantizers.gguf.utils import dequantize_functions

    kind = gguf.GGMLQuantizationType[name]
    block_size, type_size = gguf.GGML_QUANT_SIZES[kind]

    def decode(blocks):
        return dequantize_functions[kind](blocks, block_size, type_size)

    check(decode, random_bits(67, type_size), target=target)
