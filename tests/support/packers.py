"""Checkpoints of any model in each scheme, packed one weight at a time.

A packer gives a weight's stored tensors, by the endings of their names, and what they stand for.
It calls the scheme's library where the tests install that, and else follows the definition.
"""

import copy
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F

from support.formats import E4M3, oracle, random_parts


class Scheme(NamedTuple):
    settings: dict
    pack: Callable


def words(codes, bits, dtype=torch.int32):
    """End to end along the last dimension, from the low bits."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = F.pad(stream, (0, -stream.shape[-1] % (8 * dtype.itemsize)))
    return (stream.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).byte().view(dtype)


def _integers(shape, bits, group, symmetric=False, shuffled=False):
    """Codes [N, K], zero points and scales [N, G], groups [K] and the weight. No product rounds."""
    n, k = shape
    g_idx = (torch.randperm if shuffled else torch.arange)(k) // (k if group == -1 else group)
    size = (n, int(g_idx.max()) + 1)
    codes, scales = torch.randint(2**bits, shape), 2.0 ** (torch.randint(-3, 0, size) - bits)
    zeros = torch.full(size, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, size)
    return codes, zeros, scales.half(), g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx]


def _planes(codes, bits, _dtype):
    widths = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}[bits]
    blocks = codes.unflatten(-1, (-1, 32))
    planes = [words(blocks >> sum(widths[:at]), each) for at, each in enumerate(widths)]
    return torch.cat(planes, -1).flatten(-2)


def gptq(bits=4, group=64, less="field", g_idx=True, dtype=torch.int32, words=words, **settings):
    """`less` is what was taken from the zero points: 1 from each field, a constant from each
    word, or nothing."""

    def pack(weight):
        found = _integers(weight.shape, bits, group, settings.get("sym"), settings.get("desc_act"))
        codes, zeros, scales, groups, weight = found
        qzeros = words(zeros.T - int(less == "field"), bits, dtype)
        if less == "word":
            qzeros -= words(torch.full([len(codes)], 4 if bits == 3 else 1), bits, dtype)
        parts = {".qweight": words(codes, bits, dtype).T, ".qzeros": qzeros, ".scales": scales.T}
        return parts | ({".g_idx": groups} if g_idx else {}), weight

    usual = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False}
    return Scheme(usual | settings, pack)


def awq(group=64, bits=4, signed=False, names=(".qweight", ".qzeros", ".scales"), **settings):
    def pack(weight):
        symmetric = not settings.get("zero_point", True)
        codes, zeros, scales, _, weight = _integers(weight.shape, bits, group, symmetric)
        order = [*range(8)] if settings.get("pack_method") == "order" else (0, 2, 4, 6, 1, 3, 5, 7)
        parts = [
            words((each - 8 * signed).T.unflatten(1, (-1, 8))[..., order].flatten(1), bits)
            for each in (codes, zeros)
        ]
        return dict(zip(names, [*parts, scales.T], strict=True)), weight

    usual = {"quant_method": "awq", "bits": bits, "group_size": group, "version": "gemm"}
    return Scheme(usual | settings, pack)


def _awq_gemv(weight):
    codes, zeros, scales, _, weight = _integers(weight.shape, 4, 64)
    zeros, scales = (F.pad(each, (0, -each.shape[1] % 16)) for each in (zeros, scales))
    return {".qweight": words(codes, 4), ".qzeros": words(zeros, 4), ".scales": scales}, weight


def _awq_interleaved(name, weight):
    codes, zeros, scales, _, weight = _integers(weight.shape, 4, 64)
    order = [
        first + step + odd for first in (0, 2, 4, 6) for odd in (0, 1) for step in (0, 8, 16, 24)
    ]
    rows = codes.unflatten(1, (-1, 32))[..., order].reshape(len(codes) // 4, 4, -1, 64)
    offsets, scales = (F.pad(it, (0, -it.shape[1] % 16)).T for it in (-zeros * scales, scales))
    qweight = words(rows.transpose(1, 2).flatten(1), 4, torch.int16)
    return {".qweight": qweight, name: offsets, ".scales": scales}, weight


def bitnet(linear_class, quantization_mode="offline"):
    def pack(weight):
        from transformers.integrations.bitnet import pack_weights

        scale = weight.abs().mean().view(1)
        codes = (weight / scale).round().clamp(-1, 1)
        parts = {".weight": weight}
        if quantization_mode == "offline":
            parts = {".weight": pack_weights(codes.clone())}
            parts[".weight_scale"] = 1 / scale if linear_class == "bitlinear" else scale
        return parts, codes * scale

    settings = {"linear_class": linear_class, "quantization_mode": quantization_mode}
    return Scheme({"quant_method": "bitnet"} | settings, pack)


def auto_round(packing_format, inner):
    settings = {key: inner.settings[key] for key in ("bits", "group_size")}
    settings |= {"quant_method": "auto-round", "data_type": "int", "sym": False, "iters": 50}
    return Scheme(settings | {"packing_format": packing_format}, inner.pack)


def _in_blocks(weight, block):
    """[rows of blocks, columns of blocks, values]"""
    height, width = (
        side if size == -1 else size for size, side in zip(block, weight.shape, strict=True)
    )
    padded = F.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2), (height, width)


def compressed_tensors(format="pack-quantized", **weights):
    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        arguments, state = scheme.weights, {"weight": weight}
        whole = (-1, -1) if arguments.strategy == "tensor" else (1, arguments.group_size or -1)
        blocks, _ = _in_blocks(weight, arguments.block_structure or whole)
        if "nvfp4" in format:
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        limits = [each.view(1) if whole[0] < 0 else each for each in blocks.aminmax(dim=-1)]
        scale, zero = calculate_qparams(*limits, arguments, state.get("weight_global_scale"))
        state |= {"weight_scale": scale} | (
            {} if arguments.symmetric else {"weight_zero_point": zero}
        )
        compressor = BaseCompressor.get_value_from_registry(format)
        state = compressor.compress(state, scheme)
        decoded = compressor.decompress(state, scheme)["weight"]
        return {f".{key}": each for key, each in state.items()}, decoded

    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    settings = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    return Scheme(settings | {"config_groups": {"group_0": group}}, pack)


def fp8(block, name=".weight_scale", stored=lambda scales: scales):
    def pack(weight):
        blocks, (height, width) = _in_blocks(weight, block)
        scales = 2 ** (
            (blocks.abs().amax(-1) / 448).log2().ceil() + torch.randint(3, blocks.shape[:2])
        )
        rows, columns = (torch.arange(each) for each in weight.shape)
        spread = scales[rows // height][:, columns // width]
        codes = (weight / spread).to(E4M3)
        parts = {".weight": codes, name: stored(scales), ".input_scale": torch.tensor(0.1)}
        return parts, codes.float() * spread

    return pack


def _of_format(format, *names):
    def pack(weight):
        parts = random_parts(format, *weight.shape, tame=True)
        return dict(zip(names, parts, strict=True)), oracle(format, parts, weight.shape)

    return pack


def modelopt(algorithm, pack, **more):
    own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return Scheme({"quant_method": "modelopt", "quantization": own | more}, pack)


def quark(pack, **weight):
    layers = {"weight": weight | {"is_dynamic": False}, "input_tensors": None, "bias": None}
    settings = {"quant_method": "quark", "global_quant_config": layers, "layer_quant_config": {}}
    return Scheme(settings | {"export": {"weight_format": "real_quantized"}}, pack)


def _bitsandbytes(weight, **options):
    from bitsandbytes import functional

    if not options:
        codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
        parts = {".weight": codes, ".SCB": largest, ".weight_format": torch.tensor(0).byte()}
        return parts, functional.int8_vectorwise_dequant(codes, largest)
    codes, state = functional.quantize_4bit(weight, **options)
    parts = {f".weight.{key}": each for key, each in state.as_dict(packed=True).items()}
    return parts | {".weight": codes}, functional.dequantize_4bit(codes, state)


def bitsandbytes(**options):
    settings = {"quant_method": "bitsandbytes", "load_in_8bit": not options}
    settings |= {
        "load_in_4bit": bool(options),
        "bnb_4bit_quant_type": options.get("quant_type", "fp4"),
    }
    return Scheme(settings, functools.partial(_bitsandbytes, **options))


def hqq(bits, axis):
    def pack(weight):
        codes = torch.randint(2**bits, weight.shape).view((-1, 64) if axis else (64, -1))
        zero = (torch.rand(codes.sum(axis, keepdim=True).shape) + 2**bits / 2 - 1).float()
        scale = (torch.rand_like(zero) + 1) / 2 ** (bits + 2)
        fields = 10 if bits == 3 else 8 // bits
        shares = F.pad(codes, (0, 0, 0, -len(codes) % fields)).chunk(fields)
        packed = sum(each << bits * place for place, each in enumerate(reversed(shares)))
        packing = b"3bit_32" if bits == 3 else b"%dbit_u8" % bits
        parts = {
            ".W_q": packed.int() if bits == 3 else packed.byte(),
            ".scale": scale,
            ".zero": zero,
        }
        numbers = {".nbits": bits, ".group_size": 64, ".axis": axis, ".shape": weight.shape}
        parts |= {key: torch.tensor(each) for key, each in numbers.items()}
        parts |= {
            ".packing": torch.tensor(list(packing)).byte(),
            ".optimize": torch.tensor(1).byte(),
        }
        return parts, ((codes - zero) * scale).view(weight.shape)

    return Scheme({"quant_method": "hqq", "quant_config": {}, "skip_modules": ["lm_head"]}, pack)


def torchao(make):
    """`make` gives the library's tensor, and the weight if the library cannot decode it here."""

    def pack(weight):
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

        tensor, decoded = (
            made if isinstance(made := make(weight), tuple) else (made, made.dequantize())
        )
        parts, metadata = flatten_tensor_state_dict({".weight": tensor})
        return parts | {".weight": metadata[".weight"]}, decoded

    return Scheme({"quant_method": "torchao", "quant_type": {"default": {}}}, pack)


def _by_torchao(config):
    def make(weight):
        from torchao import quantization

        layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
        layer.weight.data = weight
        quantization.quantize_(layer, config(quantization))
        return layer.weight

    return torchao(make)


def _torchao_mx(element, swizzled):
    def make(weight):
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

        if element is None:
            overall = weight.abs().max() / 448 / 6
            return NVFP4Tensor.to_nvfp4(
                weight, per_tensor_scale=overall, is_swizzled_scales=swizzled
            )
        return MXTensor.to_mx(weight, element, is_swizzled_scales=swizzled)

    return torchao(make)


def _spanning_codes(weight):
    """Codes, and the scales and the middles [G, N] of groups of 32."""
    low, high = weight.unflatten(1, (-1, 32)).aminmax(dim=-1, keepdim=True)
    scales, middles = (each.bfloat16() for each in ((high - low) / 15, low + (high - low) * 8 / 15))
    codes = (
        ((weight.unflatten(1, (-1, 32)) - middles) / scales + 8).nan_to_num().round().clamp(0, 15)
    )
    decoded = ((codes - 8) * scales + middles).flatten(1)
    return codes.flatten(1).long(), scales[..., 0].T, middles[..., 0].T, decoded


def _torchao_int4(weight):
    from torchao.quantization import Int4Tensor

    codes, scales, middles, decoded = _spanning_codes(weight)
    factors = (torch.rand(weight.shape[1]) + 0.5).bfloat16()
    packed = words(codes - 8, 4, torch.int8)
    return Int4Tensor(packed, scales, middles, [1, 32], weight.shape, factors), decoded * factors


def _torchao_tiles(is_amd, weight):
    """Only a GPU has the library's packer. This follows its lanes."""
    from torchao.quantization import Int4TilePackedTo4dTensor

    (n, k), height = weight.shape, 16 if is_amd else 8
    codes, scales, middles, decoded = _spanning_codes(F.pad(weight, (0, -k % 1024)))
    sizes = (n // height, codes.shape[1] // 128, 4 * height, 4, 8)
    tile, outer, lane, inner, field = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    if is_amd:
        row, byte = lane % 16, lane // 16 * 2 + torch.tensor([0, 1, 8, 9])[field % 4]
    else:
        row, byte = lane // 4, lane % 4 + field % 4 * 4
    column = outer * 128 + inner * 32 + byte * 2 + field // 4
    packed = words(codes[tile * height + row, column], 4).view(n // 8, -1, 32, 4)
    groups = torch.stack([scales, middles], -1)
    return Int4TilePackedTo4dTensor(packed, groups, [1, 32], weight.shape), decoded[:, :k]


def _fp8_method(pack, **settings):
    return Scheme({"quant_method": "fp8", "activation_scheme": "dynamic"} | settings, pack)


def _e8m0(scales):
    return scales.to(torch.float8_e8m0fnu)


_BY_GPTQMODEL = {"less": "word", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
_GROUPS = {"strategy": "group", "group_size": 64}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_FP8 = {"format": "float-quantized", "type": "float"}
_QUARK = (".weight", ".weight_zero_point", ".weight_scale")
SCHEMES = {
    "gptq": gptq(),
    "gptq by rows": gptq(8, -1),
    "gptq with a short group": gptq(group=128, g_idx=False),
    "gptq v2 in act-order": gptq(3, less=None, desc_act=True, checkpoint_format="gptq_v2"),
    **{f"gptqmodel {bits}": gptq(bits, **_BY_GPTQMODEL) for bits in (2, 3, 4, 8)},
    "gptqmodel 7": gptq(3, meta={"quantizer": ["gptqmodel:7.0.0"]}),
    "gptqmodel int16": gptq(dtype=torch.int16, pack_dtype="int16", **_BY_GPTQMODEL),
    **{
        f"gptqmodel {bits} in planes": gptq(
            bits, less=None, words=_planes, desc_act=bits == 6, checkpoint_format="gptq_p"
        )
        for bits in (3, 5, 6, 7)
    },
    "gptq 5 by auto-round": gptq(5, provider="auto-round"),
    "awq": awq(),
    "awq gemv_fast": Scheme(
        awq(version="gemv_fast").settings, functools.partial(_awq_interleaved, ".qzeros")
    ),
    "llm-awq": Scheme(
        awq(backend="llm-awq").settings, functools.partial(_awq_interleaved, ".scaled_zeros")
    ),
    "awq by gptqmodel": awq(quant_method="gptq", method="gptq", version=None, format="gemm"),
    "awq by rows": awq(-1),
    "awq symmetric": awq(zero_point=False),
    "awq gemv": Scheme(awq(version="GEMV").settings, _awq_gemv),
    "awq by quark": awq(signed=True, zero_point=False, pack_method="reorder"),
    "awq by quark in order": awq(pack_method="order"),
    "auto-round": auto_round("auto_round:auto_gptq", gptq(g_idx=False)),
    "auto-round asymmetric": auto_round("auto_round", gptq(2, less=None, g_idx=False)),
    "auto-round 7": auto_round("auto_round:auto_gptq", gptq(7, g_idx=False)),
    "auto-round awq 6": auto_round("auto_round:auto_awq", awq(bits=6)),
    "auto-round awq": auto_round("auto_round:auto_awq", awq()),
    **{
        f"compressed-tensors {bits}": compressed_tensors(
            num_bits=bits, symmetric=bits % 2 == 0, **_GROUPS
        )
        for bits in range(1, 9)
    },
    "compressed-tensors by rows": compressed_tensors(
        num_bits=4, strategy="channel", symmetric=False
    ),
    "compressed-tensors by tensor": compressed_tensors(num_bits=4, symmetric=False),
    "compressed-tensors in blocks": compressed_tensors(
        num_bits=4, strategy="block", block_structure=[32, 128], symmetric=False
    ),
    "compressed-tensors unpacked": compressed_tensors(
        "naive-quantized", num_bits=4, symmetric=False, **_GROUPS
    ),
    "compressed-tensors int8": compressed_tensors("int-quantized", strategy="channel"),
    "compressed-tensors fp8": compressed_tensors(**_FP8),
    "compressed-tensors fp8 by rows": compressed_tensors(**_FP8, strategy="channel"),
    "compressed-tensors fp8 in blocks": compressed_tensors(
        **_FP8, strategy="block", block_structure=[128, 128]
    ),
    "compressed-tensors nvfp4": compressed_tensors(
        "nvfp4-pack-quantized",
        type="float",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype="torch.float8_e4m3fn",
    ),
    "compressed-tensors mxfp4": compressed_tensors("mxfp4-pack-quantized", num_bits=4, **_MX),
    "compressed-tensors mxfp6": compressed_tensors("mxfp6-pack-quantized", num_bits=6, **_MX),
    "compressed-tensors mxfp8": compressed_tensors("mxfp8-quantized", **_MX),
    "fp8": _fp8_method(fp8((-1, -1), stored=torch.squeeze), weight_block_size=None),
    "fp8 in blocks": _fp8_method(
        fp8((128, 128), ".weight_scale_inv"), weight_block_size=[128, 128]
    ),
    "fp8 in other blocks": _fp8_method(
        fp8((48, 128), ".scale", _e8m0), weight_block_size=[48, 128]
    ),
    "fp8 by rows": Scheme(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, fp8((1, -1))
    ),
    "fp8 by gptqmodel": _fp8_method(
        fp8((1, -1), ".weight_scale_inv", lambda scales: 1 / scales.squeeze()),
        weight_scale_method="row",
        weight_scale_semantics="inverse",
    ),
    "modelopt fp8": modelopt("FP8", fp8((-1, -1), stored=torch.squeeze)),
    "modelopt fp8 by rows": modelopt(
        "FP8_PER_CHANNEL_PER_TOKEN", fp8((1, -1), stored=torch.squeeze)
    ),
    "modelopt nvfp4": modelopt(
        "NVFP4", _of_format("nvfp4", ".weight", ".weight_scale", ".weight_scale_2"), group_size=16
    ),
    "quark fp8": quark(fp8((1, -1), stored=torch.squeeze), dtype="fp8_e4m3", qscheme="per_channel"),
    "quark int4": quark(
        awq(signed=True, names=_QUARK).pack, dtype="int4", qscheme="per_group", group_size=64
    ),
    "bitsandbytes int8": bitsandbytes(),
    "bitsandbytes nf4": bitsandbytes(quant_type="nf4", compress_statistics=True),
    "bitsandbytes fp4": bitsandbytes(quant_type="fp4", blocksize=128),
    **{f"hqq {bits}": hqq(bits, axis=1) for bits in (1, 2, 3, 4, 8)},
    "bitnet": bitnet("bitlinear"),
    "bitnet that multiplies": bitnet("autobitlinear"),
    "bitnet online": bitnet("autobitlinear", "online"),
    "hqq by columns": hqq(3, axis=0),
    "torchao fp8": _by_torchao(lambda it: it.Float8WeightOnlyConfig()),
    "torchao int8": _by_torchao(lambda it: it.Int8WeightOnlyConfig(version=2)),
    "torchao intx": _by_torchao(
        lambda it: it.IntxWeightOnlyConfig(torch.int3, it.PerGroup(32), it.MappingType.ASYMMETRIC)
    ),
    "torchao int4": torchao(_torchao_int4),
    "torchao int4 in tiles": torchao(functools.partial(_torchao_tiles, False)),
    "torchao int4 in amd tiles": torchao(functools.partial(_torchao_tiles, True)),
    "torchao nvfp4": _torchao_mx(None, swizzled=True),
    "torchao mxfp4": _torchao_mx(torch.float4_e2m1fn_x2, swizzled=False),
    "torchao mxfp6": _torchao_mx("fp6_e3m2", swizzled=False),
    "torchao mxfp8": _torchao_mx(E4M3, swizzled=True),
}


@dataclass
class Stored:
    kind: type
    config: dict
    settings: dict
    # Text is the file's metadata.
    tensors: dict
    # The dense checkpoint that it stands for.
    decoded: dict

    def copy(self):
        tensors = {key: copy.deepcopy(each) for key, each in self.tensors.items()}
        return Stored(self.kind, self.config, copy.deepcopy(self.settings), tensors, self.decoded)

    def split(self):
        metadata = {key: each for key, each in self.tensors.items() if isinstance(each, str)}
        tensors = {key: each for key, each in self.tensors.items() if key not in metadata}
        contiguous = {"memory_format": torch.contiguous_format}
        return {key: each.clone(**contiguous) for key, each in tensors.items()}, metadata

    def write(self, folder):
        tensors, metadata = self.split()
        safetensors.torch.save_file(
            tensors, folder / "model.safetensors", metadata | {"format": "pt"}
        )
        config = self.config | {"quantization_config": self.settings}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def twin(self):
        config = self.kind.config_class.from_dict(copy.deepcopy(self.config))
        return self.kind.from_pretrained(None, config=config, state_dict=dict(self.decoded))


def in_a_block(key):
    return key.endswith(("proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def stored(model, folder, choose):
    """Under the names that the model is published with. `choose` gives a key's scheme, or None."""
    model.save_pretrained(folder / "dense")
    decoded = safetensors.torch.load((folder / "dense/model.safetensors").read_bytes())
    tensors, settings = dict(decoded), None
    for key in sorted(decoded):
        if scheme := choose(key):
            parts, weight = scheme.pack(tensors.pop(key))
            tensors |= {key.removesuffix(".weight") + end: each for end, each in parts.items()}
            decoded[key], settings = weight.detach().float(), settings or scheme.settings
    config = json.loads((folder / "dense/config.json").read_text())
    return Stored(type(model), config, copy.deepcopy(settings), tensors, decoded)
