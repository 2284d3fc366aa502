"""Random parts for every built-in format, and a decode of them that we did not write."""

import functools

import gguf
import ml_dtypes
import numpy as np
import torch
from fly_torch._formats import FORMATS

from support.targets import random_bits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def words(*shape):
    return random_bits(*shape, dtype=torch.int32)


def random_parts(format, n, k, tame=False):
    """Any bits at all, or if `tame` scales that keep a product finite."""

    def floats(*shape, dtype):
        if not tame:
            return random_bits(*shape, dtype=dtype)
        return (torch.rand(shape) * 0.02 + 0.02).to(dtype)

    exponents = torch.randint(*((120, 128) if tame else (0, 256)), (n, k // 32)).byte()
    family, _, variant = format.rpartition("_")
    if "gguf_" in format:
        weights, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
        blocks = random_bits(n, k // weights, size)
        # Clearing a high bit of every byte leaves every scale finite, wherever it lies.
        return [(blocks & 0xBB if tame else blocks).flatten(1)]
    if family == "mxfp8":
        codes = random_bits(n, k) & (0xBF if tame else 0xFF)
        return [codes.view(E4M3 if variant == "e4m3" else torch.float8_e5m2), exponents]
    if format.startswith("mxfp"):
        return [random_bits(n, k * int(format[4]) // 8), exponents]
    if format.startswith("nvfp4"):
        return [random_bits(n, k // 2), floats(n, k // 16, dtype=E4M3), torch.tensor(0.37)]
    if family.startswith("gptq"):
        bits = int(variant[3])
        scales = floats(k // 64, n, dtype=torch.float16)
        return [words(k * bits // 32, n), words(k // 64, n * bits // 32), scales]
    if format == "awq":
        return [words(k, n // 8), words(k // 64, n // 8), floats(k // 64, n, dtype=torch.float16)]
    if format.startswith(("int", "fly.int")):
        bits = int(format[-1])
        return [
            words(n, k * bits // 32),
            floats(n, k // 64, dtype=BF16),
            words(-(-n * bits // 32), k // 64),
        ]
    if format.startswith("fly.fp8"):
        codes = random_bits(n, k) & (0xBF if tame else 0xFF)
        blocks = (-(-n // 128), -(-k // 128)) if variant == "block" else (n, 1)
        return [codes.view(E4M3), floats(*blocks, dtype=torch.float32)]
    if family == "fly.hqq":
        scale, zero = (floats(n * k // 64, 1, dtype=torch.float16) for _ in range(2))
        return [random_bits(n, k * int(format[-1]) // 8), scale, zero * 20]
    if format == "fly.torchao_int4":
        return [random_bits(n, k // 2), *(floats(n, k // 64, dtype=BF16) for _ in range(2))]
    if format.startswith("fly.gptq_table"):
        bits, scales = int(format[-1]), floats(n // 8, k, dtype=torch.float16)
        return [words(n * bits // 32, k), words(n // 8, k * bits // 32), scales]
    if format == "fly.dense":
        return [floats(n, k, dtype=BF16)]
    if format == "bitnet":
        return [random_bits(n // 4, k), floats(1, dtype=BF16)]
    from bitsandbytes.functional import get_4bit_type

    absmax = floats(n * k // 64, dtype=torch.float32)
    return [random_bits(n * k // 2, 1), absmax, get_4bit_type(format, "cpu")]


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.partition("gguf_")[2].upper()]


def numpy_codes(packed, bits, order="little"):
    """The definition of a stream of codes."""
    stream = np.unpackbits(packed.contiguous().view(torch.uint8).numpy(), axis=-1, bitorder=order)
    stream = stream[..., : stream.shape[-1] // bits * bits].reshape(*packed.shape[:-1], -1, bits)
    return (stream << np.arange(bits)[:: 1 if order == "little" else -1]).sum(-1)


def _mx(element, bits, packed, scales):
    values = numpy_codes(packed, bits).astype(np.uint8).view(element).astype(np.float32)
    factors = scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return torch.from_numpy(values * factors.repeat(32, -1))


def _gguf(format, blocks):
    if format == "fly.gguf_q1_0":
        # The package does not decode it: a scale, and a sign for each of 128 weights.
        scales, signs = blocks.unflatten(-1, (-1, 18)).split([2, 16], -1)
        signs = torch.from_numpy(numpy_codes(signs, 1) * 2 - 1)
        return (scales.view(torch.float16).float() * signs).flatten(-2)
    values = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf_type(format)))
    if format == "gguf_mxfp4":
        # In E8M0's definition 255 is NaN, and in the package 2^128.
        values[(blocks[:, ::17] == 255).repeat_interleave(32, 1)] = torch.nan
    return values


def _nvfp4(packed, scales, global_scale):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return NVFP4Tensor(packed, scales, 16, BF16, global_scale).dequantize(torch.float32)


def compressed_tensors_scheme(**weights):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def _nvfp4_ct(packed, scales, global_scale):
    from compressed_tensors.compressors import NVFP4PackedCompressor

    scheme = compressed_tensors_scheme(
        num_bits=4, type="float", strategy="tensor_group", group_size=16
    )
    state = {"weight_packed": packed, "weight_scale": scales}
    state["weight_global_scale"] = global_scale.view(1)
    return NVFP4PackedCompressor.decompress(state, scheme)["weight"]


def _int(bits, packed, scales, zeros=None):
    from compressed_tensors.compressors import PackedQuantizationCompressor

    shape = torch.tensor([len(packed), packed.shape[1] * 32 // bits])
    scheme = compressed_tensors_scheme(
        num_bits=bits, group_size=int(shape[1]) // scales.shape[1], symmetric=zeros is None
    )
    state = {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}
    state |= {} if zeros is None else {"weight_zero_point": zeros}
    return PackedQuantizationCompressor.decompress(state, scheme)["weight"]


def _fp8(block, weight, scales):
    from compressed_tensors.compressors import FloatQuantizationCompressor

    layout = {"strategy": "block", "block_structure": block} if block else {"strategy": "channel"}
    scheme = compressed_tensors_scheme(type="float", **layout)
    state = {"weight": weight, "weight_scale": scales}
    return FloatQuantizationCompressor.decompress(state, scheme)["weight"]


def _hqq(bits, packed, scale, zero):
    codes = numpy_codes(packed, bits).astype(np.float16)
    values = (codes.reshape(len(scale), -1) - zero.numpy()) * scale.numpy()
    return torch.from_numpy(values.reshape(codes.shape))


def _torchao_int4(packed, scales, offsets):
    codes = numpy_codes(packed, 4)
    signed = np.where(codes < 8, codes, codes - 16).astype(np.float32)
    scales, offsets = (each.float().numpy().repeat(64, -1) for each in (scales, offsets))
    return torch.from_numpy(signed * scales + offsets)


def _times_scales(codes, zeros, scales, g_idx=None):
    """Of [K, N] and [groups, N]."""
    groups = (
        np.arange(len(codes)) // (len(codes) // len(scales)) if g_idx is None else g_idx.numpy()
    )
    return torch.from_numpy((codes - zeros[groups]).astype(np.float16) * scales.numpy()[groups]).t()


def _gptq(bits, version, qweight, qzeros, *others):
    zeros = (numpy_codes(qzeros, bits) + (version == 1)) % 2**bits
    return _times_scales(numpy_codes(qweight.t(), bits).T, zeros, *others)


def _gptq_table(bits, *parts):
    return _gptq(bits, 2, *parts).t()


def _awq(qweight, qzeros, scales):
    def columns(packed):
        nibbles = numpy_codes(packed, 4).reshape(len(packed), -1, 8)
        return nibbles[..., np.argsort([0, 2, 4, 6, 1, 3, 5, 7])].reshape(len(packed), -1)

    return _times_scales(columns(qweight), columns(qzeros), scales)


def _bitnet(weight, scale):
    from transformers.integrations.bitnet import unpack_weights

    return unpack_weights(weight, scale.dtype) * scale


def bitsandbytes_decode(weight, state):
    from bitsandbytes.functional import dequantize_4bit

    if state.quant_type == "fp4":
        # Its stored map has 0 for codes 0 and 8, but without AVX-512 its kernel gives -0 for 8.
        high, low = (torch.where(codes == 8, 0, codes) for codes in (weight >> 4, weight & 15))
        weight = high << 4 | low
    return dequantize_4bit(weight, state)


def _bitsandbytes(kind, shape, weight, absmax, quant_map):
    from bitsandbytes.functional import QuantState

    state = QuantState(absmax, shape, quant_map, 64, kind, torch.float32)
    return bitsandbytes_decode(weight, state)


_ORACLES = {
    "mxfp4": functools.partial(_mx, ml_dtypes.float4_e2m1fn, 4),
    "mxfp6_e2m3": functools.partial(_mx, ml_dtypes.float6_e2m3fn, 6),
    "mxfp6_e3m2": functools.partial(_mx, ml_dtypes.float6_e3m2fn, 6),
    "mxfp8_e4m3": functools.partial(_mx, ml_dtypes.float8_e4m3fn, 8),
    "mxfp8_e5m2": functools.partial(_mx, ml_dtypes.float8_e5m2, 8),
    "nvfp4": _nvfp4,
    "nvfp4_ct": _nvfp4_ct,
    **{f"int{bits}": functools.partial(_int, bits) for bits in (4, 8)},
    **{f"gptq_int{bits}": functools.partial(_gptq, bits, 1) for bits in (2, 3, 4, 8)},
    **{f"gptq_v2_int{bits}": functools.partial(_gptq, bits, 2) for bits in (2, 3, 4, 8)},
    **{f"fly.int{bits}": functools.partial(_int, bits) for bits in (1, 2, 3, 5, 6, 7)},
    **{f"fly.hqq_int{bits}": functools.partial(_hqq, bits) for bits in (1, 2, 3, 4, 8)},
    **{f"fly.gptq_table_int{bits}": functools.partial(_gptq_table, bits) for bits in (2, 3, 4, 8)},
    "fly.fp8": functools.partial(_fp8, None),
    "fly.fp8_block": functools.partial(_fp8, [128, 128]),
    "fly.torchao_int4": _torchao_int4,
    "fly.dense": torch.clone,
    "awq": _awq,
    "bitnet": _bitnet,
}
BUILT_IN = list(FORMATS)


def oracle(format, parts, shape):
    with np.errstate(all="ignore"):
        if "gguf_" in format:
            return _gguf(format, *parts)
        if format in ("nf4", "fp4"):
            return _bitsandbytes(format, shape, *parts)
        return _ORACLES[format](*parts)


@functools.cache
def real_weight():
    """[192, 1536], of a trained model."""
    from safetensors import safe_open
    from transformers.utils.hub import cached_file

    with safe_open(cached_file(MODEL, "model.safetensors"), "pt") as file:
        return file.get_tensor("model.layers.3.mlp.down_proj.weight")[:192].clone()
