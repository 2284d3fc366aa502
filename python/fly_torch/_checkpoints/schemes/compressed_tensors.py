"""compressed-tensors, as llm-compressor writes it."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes import blocks, inputs
from fly_torch._checkpoints.schemes.gptq import group_indices
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme
from fly_torch._checkpoints.schemes.settings import Settings, pattern, unsupported
from fly_torch._formats.bits import pack
from fly_torch._formats.float8 import FLOAT8S
from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import int_format
from fly_torch._nn.activations import Activations

_CODES = ("int", "float", "naive", "mxfp8")
_PACKED = ("pack", "nvfp4-pack", "mxfp4-pack", "mxfp6-pack")
_FORMATS = [f"{each}-quantized" for each in (*_PACKED, *_CODES)]
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_MX_INPUTS = {"float4": "_mxfp4_even", "float6": "_mxfp6_even", "float8": "_mxfp8_ct"}
_SCALE, _ZERO = ".weight_scale", ".weight_zero_point"


class Weights(NamedTuple):
    format: str
    is_float: bool
    bits: int
    block: blocks.Block
    symmetric: bool
    act_order: bool


class Group(NamedTuple):
    weights: Weights
    # As they are stored.
    inputs: Any
    outputs: Any


def _zero_points(layer: Layer, kind: Weights, groups: int) -> list[Tensor]:
    """Of packed codes, packed along the columns. Early releases stored them unpacked."""
    if kind.symmetric and not layer.has(_ZERO):
        return []
    if layer.take(_ZERO).dtype == torch.int32 and kind.block[0] == 1:
        height = -(-layer.rows * kind.bits // 32)
        return [layer.take(_ZERO, shape=(*layer.experts, height, groups))]
    zeros, half = blocks.grid(layer, _ZERO, kind.block, torch.int8).int(), 1 << kind.bits - 1
    if zeros.min() < -half or zeros.max() >= half:
        raise ValueError(f"its weight_zero_point does not fit in a num_bits of {kind.bits}")
    codes = (_for_each_row(layer, zeros, kind) + half).byte().mT
    codes = torch.nn.functional.pad(codes, (0, -layer.rows % 32))
    words = pack(codes, kind.bits).contiguous().view(torch.int32)
    return [words[..., : -(-layer.rows * kind.bits // 32)].mT]


def _for_each_row(layer: Layer, values: Tensor, kind: Weights) -> Tensor:
    # Groups keep their number, which any indices refer to.
    return values if kind.block[0] == 1 else blocks.by_groups(layer, values, kind.block)


def _integers(layer: Layer, kind: Weights, is_packed: bool) -> Found:
    scales = _for_each_row(layer, blocks.grid(layer, _SCALE, kind.block, *FLOATS), kind)
    groups, size = scales.shape[-1], kind.block[1] * (kind.block[0] == 1)
    # A placeholder of -1 was never filled in.
    if (
        layer.has(".weight_g_idx")
        and (layer.take(".weight_g_idx") == -1).all()
        and not kind.act_order
    ):
        g_idx = []
    else:
        g_idx = group_indices(layer, ".weight_g_idx", groups, size, kind.act_order)
    if is_packed:
        codes = layer.codes(".weight_packed", torch.int32, bits=kind.bits)
        return int_format(kind.bits), [codes, scales, *_zero_points(layer, kind, groups), *g_idx]
    parts = [layer.codes(".weight", torch.int8), scales]
    if layer.has(_ZERO) or not kind.symmetric:
        parts.append(_for_each_row(layer, blocks.grid(layer, _ZERO, kind.block, torch.int8), kind))
    return "int8", parts + g_idx


def _floats(layer: Layer, kind: Weights) -> Found:
    blocks.no_zero_point(layer, _ZERO)
    if kind.bits == 8:
        return blocks.float8(layer, layer.codes(".weight", *FLOAT8S), _SCALE, kind.block)
    if (kind.bits, kind.block) == (4, (1, 16)):
        return blocks.nvfp4(layer, "nvfp4_ct", 16, ".weight_packed", _SCALE, ".weight_global_scale")
    if kind.block != blocks.MX:
        raise unsupported(f"for floats of {kind.bits} bits, the group_size", kind.block[1])
    return blocks.mx(layer, {4: "mxfp4", 6: "mxfp6_e2m3"}[kind.bits], ".weight_packed", _SCALE)


def _read(layer: Layer, group: Group) -> Found:
    kind = group.weights
    if layer.has(".weight_shape"):
        shape = layer.take(".weight_shape").flatten()[:4].tolist()
        if shape not in (list(layer.shape), list(layer.shape[-2:])):
            raise ValueError(
                f"the config gives {list(layer.shape)}, but its weight_shape is {shape}"
            )
    if kind.is_float:
        return _floats(layer, kind)
    # With several formats, a checkpoint may not say which a layer has.
    is_packed = layer.has(".weight_packed") or ("pack" in kind.format and not layer.has(".weight"))
    return _integers(layer, kind, is_packed)


def _weights(settings: Settings, format: str) -> Weights:
    is_float = settings.choice("type", "int", "float", default="int") == "float"
    bits = settings.bits("num_bits", *((4, 6, 8) if is_float else range(1, 9)), default=8)
    size, block = settings.group_size("group_size"), settings.block("block_structure")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = settings.choice("strategy", *_STRATEGIES, default=implied)
    if ("group" in strategy) != (implied == "group") or (strategy == "block") != bool(block):
        raise ValueError(
            f"{settings.name('strategy')} {strategy!r} does not go with a group_size of {size} and "
            f"a block_structure of {block}: correct the one that is wrong"
        )
    order = settings.raw("actorder")
    if order not in (None, False, True, "weight", "static", "group", "dynamic"):
        raise unsupported(f"the setting {settings.name('actorder')}", order)
    block = block or (blocks.TENSOR if strategy == "tensor" else (1, size or -1))
    symmetric = settings.get("symmetric", True)
    settings.finish("observer observer_kwargs scale_dtype zp_dtype")
    return Weights(format, is_float, bits, block, symmetric, order in (True, "group", "dynamic"))


def _inputs(layer: Layer, settings: Settings) -> Activations:
    kind = f"{settings.get('type', 'int')}{settings.get('num_bits', 8)}".lower()
    size, dynamic = settings.group_size("group_size"), settings.raw("dynamic")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy, symmetric = settings.get("strategy", implied).lower(), settings.get("symmetric", True)
    has_e8m0 = settings.raw("scale_dtype") == "torch.uint8"
    match kind, strategy, dynamic or False, symmetric:
        case "int8", "tensor", False, _:
            zero_point = None if symmetric else ".input_zero_point"
            return inputs.static_int8(layer, ".input_scale", zero_point)
        case "float8", "tensor", False, True:
            return inputs.static_fp8(layer)
        case "float4", "tensor_group", "local", True if size == 16:
            return inputs.nvfp4(layer, ".input_global_scale")
        case "int8", "token", True, _:
            mode: str | None = "_full_range_int8" if symmetric else "_asymmetric_int8"
        case "float8", "token", True, True:
            mode = "fp8"
        # Its first MX checkpoints name no type for the scales, and FP4 then has no other.
        case _, "group", True, True if size == 32 and (has_e8m0 or kind == "float4"):
            mode = _MX_INPUTS.get(kind)
        case "int8" | "float8", "group", True, True if not has_e8m0:
            mode = f"_{'fp8' if kind == 'float8' else 'full_range_int8'}_by_{size}"
        case _:
            mode = None
    return inputs.dynamic(mode, "the input_activations", settings.values)


def _activations(layer: Layer, candidates: list[Group]) -> Activations | None:
    group: Group = layer.kind
    if any(each.weights == group.weights and each != group for each in candidates):
        raise inputs.cannot_follow("config_groups, none of whose targets is", layer.name)
    # On these two, it is the KV cache's.
    if group.outputs and not layer.name.endswith(("k_proj", "v_proj")):
        raise inputs.cannot_follow("the output_activations", group.outputs)
    return _inputs(layer, Settings(group.inputs, "input_activations")) if group.inputs else None


def _check_transforms(settings: Settings) -> None:
    """Those at a weight's sides were multiplied into it. The others run with the model."""
    for group in settings.section("transform_config").sections("config_groups").values():
        for each in group.get("apply", list[object]()):
            place = Settings(each, group.name("apply"))
            place.choice("location", "weight_input", "weight_output", what="the transform at")
    if transforms := settings.section("transform_config").values.keys() - {"config_groups"}:
        raise unsupported("the setting transform_config", sorted(transforms))


def scheme(settings: Settings) -> Scheme:
    settings.section("sparsity_config").choice("format", "dense", default="dense")
    # The first releases had the quantiser's settings beside those for sparsity.
    if inner := settings.optional("quantization_config", dict):
        settings.finish("version")
        return scheme(Settings(inner, "quantization_config"))
    _check_transforms(settings)
    format = settings.get("format", "")
    targets: dict[str, Group] = {}
    # The targets whose weights are dense and whose inputs are not. Attention's are the cache's.
    unfollowed: list[object] = []
    for group in settings.sections("config_groups").values():
        sides = group.raw("input_activations"), group.raw("output_activations")
        if (weights := group.section("weights")).values:
            own = group.choice("format", *_FORMATS, "mixed-precision", default=format)
            names = map(str, group.get("targets", list[object]()) or ["Linear"])
            targets |= dict.fromkeys(names, Group(_weights(weights, own), *sides))
        elif sides[0] and not re.search("Attention|attn\\$?'", str(group.raw("targets"))):
            unfollowed.append(group.raw("targets"))
        group.finish("targets format")
    settings.finish(
        "version quantization_status global_compression_ratio kv_cache_scheme run_compressed",
        "use_optimized_inference attention_input_activations fp8_dtype_flavor",
    )
    patterns = [
        (pattern(name[3:], "targets"), targets[name])
        for name in sorted(targets)
        if name.startswith("re:")
    ]
    classes = sorted(name for name in targets if re.fullmatch(r"[A-Z]\w*", name))
    kinds = [*{id(each): each for each in targets.values()}.values()]

    def candidates(layer: Layer) -> list[Group]:
        """A layer's name comes before a pattern, and that before its class."""
        found = (
            [targets[name] for name in layer.names if name in targets]
            or [kind for regex, kind in patterns if any(map(regex.match, layer.names))]
            or [targets[name] for name in classes if layer.is_instance(name)]
        )
        return found[:1] or kinds

    def read(layer: Layer) -> Found:
        return layer.by_first_that_fits(candidates(layer), _read)

    def activations(layer: Layer) -> Activations | None:
        if unfollowed:
            raise inputs.cannot_follow("input_activations for the dense layers", unfollowed[0])
        return _activations(layer, candidates(layer))

    return Scheme((".weight_packed", _SCALE), read, activations=activations)
