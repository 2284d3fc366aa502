"""AMD's Quark, under its own method name. It also writes AWQ's and FP8's."""

import fnmatch
import re
from typing import Any, NamedTuple

import torch

from fly_torch._checkpoints.schemes import awq, blocks, inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, overwrite
from fly_torch._checkpoints.schemes.settings import Settings, unsupported
from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import awq_columns
from fly_torch._formats.microscaling import E4M3
from fly_torch._nn.activations import Activations

_FLOAT8S = {"fp8_e4m3": (E4M3, torch.float8_e4m3fnuz), "fp8_e5m2": (torch.float8_e5m2,)}
_DTYPES = ("fp4", "fp6_e2m3", "fp6_e3m2", *_FLOAT8S, "int4", "uint4", "int8", "uint8")
_SCHEMES = ("per_tensor", "per_channel", "per_group", "per_block")
# These only choose the codes, or leave their work in the weights.
_ALGORITHMS = (
    *("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "smoothquant", "autosmoothquant"),
    *("rotation", "quarot"),
)
_SEARCH = """symmetric round_method scale_type scale_calculation_mode observer_cls is_scale_quant
    enable_buffer_reuse max_input_numel is_mx_scale_constraint"""
# By the type, and how a block's scale is rounded.
_MX_INPUTS = {
    ("fp4", "even"): "_mxfp4_even",
    ("fp6_e2m3", "even"): "_mxfp6_even",
    ("fp6_e3m2", "even"): "_mxfp6_e3m2_even",
    ("fp8_e4m3", "even"): "_mxfp8_even",
    ("fp4", "floor"): "mxfp4",
    ("fp6_e2m3", "floor"): "mxfp6",
    ("fp8_e4m3", "floor"): "mxfp8",
}
_SCALE, _ZERO = ".weight_scale", ".weight_zero_point"


class Kind(NamedTuple):
    dtype: str
    block: blocks.Block
    scale_format: str
    in_order: bool
    # As they are stored.
    inputs: Any = None
    outputs: Any = None


def _four_bits(layer: Layer, kind: Kind) -> Found:
    """By rows, where there are no groups."""
    words = layer.codes(".weight", torch.int32, bits=4)
    scales = blocks.grid(layer, _SCALE, kind.block, *FLOATS).expand(layer.rows, 1)
    if kind.block == blocks.TENSOR:
        zeros = blocks.grid(layer, _ZERO, kind.block, torch.int32)[0].expand(layer.rows).byte() & 15
    else:
        zeros = unpack(layer.take(_ZERO, torch.int32, shape=[-(-layer.rows // 8)]), 4)
        zeros = zeros if kind.in_order else awq_columns(zeros)
    if not kind.in_order:
        words = overwrite(words, pack(awq_columns(unpack(words, 4)), 4).view(torch.int32))
    codes = [words, pack(zeros, 4).clone().view(torch.int32)]
    words, zeros = map(awq.unsigned, codes) if kind.dtype == "int4" else codes
    return "int4", [words, scales, zeros[:, None]]


def _eight_bits(layer: Layer, kind: Kind) -> Found:
    if kind.block[0] == 1 and layer.take(_SCALE).ndim == 2:
        for suffix in (".weight", _SCALE, _ZERO):
            if (each := layer.take(suffix)).ndim == 2:
                layer.replace(suffix, overwrite(each, each.mT))
    is_signed = kind.dtype == "int8"
    codes = layer.codes(".weight", torch.int8 if is_signed else torch.uint8)
    zeros = blocks.grid(layer, _ZERO, kind.block).int() - 128 * (not is_signed)
    codes = codes if is_signed else codes.bitwise_xor_(128).view(torch.int8)
    return blocks.int8(layer, codes, _SCALE, kind.block, zeros)


def _read(layer: Layer, kind: Kind) -> Found:
    if kind.dtype.endswith("int8"):
        return _eight_bits(layer, kind)
    if kind.dtype.endswith("int4"):
        if kind.block[0] != 1 and kind.block != blocks.TENSOR:
            raise unsupported(f"for {kind.dtype}, the block_size", kind.block)
        if layer.take(_SCALE).ndim < 2:
            return _four_bits(layer, kind)
        layout = awq.Awq(kind.block[1], kind.dtype == "int4", kind.in_order)
        return awq.read(layer, layout, (".weight", _ZERO, _SCALE))
    blocks.no_zero_point(layer, _ZERO)
    if kind.dtype in _FLOAT8S:
        return blocks.float8(
            layer, layer.codes(".weight", *_FLOAT8S[kind.dtype]), _SCALE, kind.block
        )
    if kind.dtype == "fp4" and kind.scale_format == "two stages":
        return blocks.nvfp4(layer, "nvfp4", kind.block[1], ".weight", _SCALE, f"{_SCALE}_2")
    if (kind.scale_format, kind.block) != ("e8m0", blocks.MX):
        raise unsupported("the scale_format and group_size", (kind.scale_format, kind.block[1]))
    return blocks.mx(layer, f"mx{kind.dtype}", ".weight", _SCALE)


def _stage(settings: Settings, in_order: bool) -> Kind:
    dtype, scheme = settings.choice("dtype", *_DTYPES), settings.choice("qscheme", *_SCHEMES)
    block: blocks.Block | None = blocks.TENSOR
    if scheme == "per_channel":
        settings.choice("ch_axis", 0, -2, default=0)
        block = blocks.ROW
    elif scheme == "per_group":
        settings.choice("ch_axis", 1, -1, default=1)
        block = (1, size) if (size := settings.group_size("group_size")) else None
    elif scheme == "per_block":
        block = settings.block("block_size")
    if block is None:
        raise ValueError(
            f"{settings.name('qscheme')} {scheme!r} needs a group_size or a block_size"
        )
    settings.choice("zero_point_type", "int32", default="int32")
    scale_format = settings.choice("scale_format", "float32", "e8m0", "e4m3", default="float32")
    settings.finish(_SEARCH, "ch_axis group_size block_size mx_element_dtype")
    return Kind(dtype, block, scale_format, in_order)


def _kind(settings: Settings, in_order: bool) -> Kind | None:
    found = settings.raw("weight") or []
    # A quantised bias has a scale of its own, which is refused.
    sides = {"inputs": settings.raw("input_tensors"), "outputs": settings.raw("output_tensors")}
    settings.finish("bias target_device")
    name = settings.name("weight")
    stages = [Settings(each, name) for each in (found if isinstance(found, list) else [found])]
    kinds = [_stage(each, in_order)._replace(**sides) for each in stages]
    if len(kinds) < 2:
        return next(iter(kinds), None)
    if [each.dtype for each in kinds] != ["fp4", "fp8_e4m3"] or not stages[1].raw("is_scale_quant"):
        raise unsupported(f"{name} in the stages", [each.dtype for each in kinds])
    return kinds[0]._replace(scale_format="two stages")


def _inputs(layer: Layer, settings: Settings) -> Activations:
    dtype, size = settings.get("dtype", ""), settings.raw("group_size")
    symmetric, axis = settings.get("symmetric", True), settings.raw("ch_axis")
    mode: str | None = None
    match dtype, settings.raw("qscheme"), settings.get("is_dynamic", False):
        case _ if settings.get("round_method", "half_even") != "half_even":
            pass
        case "int8", "per_tensor", False:
            zero_point = None if symmetric else ".input_zero_point"
            return inputs.static_int8(layer, ".input_scale", zero_point)
        case "fp8_e4m3", "per_tensor", False:
            return inputs.static_fp8(layer)
        # Tokens are the first axis of two, or the second of three.
        case "int8", "per_channel", True if axis in (0, 1, -2):
            mode = "_full_range_int8" if symmetric else "_asymmetric_int8"
        case "fp8_e4m3", "per_channel", True if axis in (0, 1, -2):
            mode = "fp8"
        case _, "per_group", True if axis == -1 and settings.raw("scale_format") == "e8m0":
            rounding = settings.get("scale_calculation_mode", "even")
            mode = _MX_INPUTS.get((dtype, rounding)) if size == 32 else None
        case "fp8_e4m3", "per_group", True if axis == -1:
            mode = f"_fp8_by_{size}" if settings.raw("scale_format") in (None, "float32") else None
    return inputs.dynamic(mode, "the input_tensors", settings.values)


def _activations(layer: Layer) -> Activations | None:
    found, outputs = layer.kind.inputs, layer.kind.outputs
    # On these two, it is the KV cache's.
    if outputs and not layer.name.endswith(("k_proj", "v_proj")):
        raise inputs.cannot_follow("the output_tensors", outputs)
    match found:
        case None | []:
            return None
        case [dict() as only] | (dict() as only):
            return _inputs(layer, Settings(only, "input_tensors"))
        case [
            {"dtype": "fp4", "group_size": 16, "is_dynamic": True},
            {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False},
        ]:
            return inputs.nvfp4(layer, ".input_scale_2")
    raise inputs.cannot_follow("the input_tensors", found)


def _check_algorithms(settings: Settings) -> None:
    found = settings.raw("algo_config") or []
    for each in found if isinstance(found, list) else [found]:
        algorithm = Settings(each, "algo_config")
        algorithm.choice("name", *_ALGORITHMS, default="awq")
        for key in ("online_r1_rotation", "r4", "online_had"):
            if algorithm.raw(key):
                raise unsupported("a rotation that runs with the model, as with algo_config's", key)


def scheme(settings: Settings) -> Scheme:
    _check_algorithms(settings)
    export = settings.section("export")
    export.choice("weight_format", "real_quantized", default="real_quantized")
    in_order = export.choice("pack_method", "reorder", "order", default="reorder") == "order"
    export.finish("kv_cache_group min_kv_scale weight_merge_groups")
    usual = _kind(settings.section("global_quant_config"), in_order)
    by_class = settings.sections("layer_type_quant_config")
    usual = _kind(by_class["Linear"], in_order) if "Linear" in by_class else usual
    own = [
        (re.compile(fnmatch.translate(name)), _kind(each, in_order))
        for name, each in settings.sections("layer_quant_config").items()
    ]
    settings.finish(
        "version quant_mode softmax_quant_spec kv_cache_quant_config kv_cache_post_rope"
    )

    def read(layer: Layer) -> Found:
        # Signed and unsigned codes have the same shapes, so only a name can choose.
        found = (each for name in layer.names for regex, each in own if regex.match(name))
        kind = next(found, usual)
        return layer.by_first_that_fits([kind] if kind else [], _read)

    return Scheme((_SCALE, _ZERO), read, activations=_activations)
