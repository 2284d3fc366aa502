"""torchao's safetensors. The file's metadata has the class and the settings of each weight."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes import blocks, inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, overwrite
from fly_torch._checkpoints.schemes.settings import ADVICE, Settings, parse, unsupported
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.float8 import FLOAT8S
from fly_torch._formats.format import FLOATS, describe
from fly_torch._nn.activations import Activations

# How activations are quantised, which kernel runs, and what the tensors' dtypes tell.
_HARMLESS = """act_quant_kwargs activation_quantization activation_dtype mm_config kernel_preference
    use_triton_kernel reduce_range dtype orig_dtype target_dtype hp_value_lb hp_value_ub"""
_ACTIVATIONS = (".act_quant_scale", ".act_quant_zero_point", ".act_per_tensor_scale")
_ZEROS = (torch.int8, torch.int32, *FLOATS)
_PART = re.compile(r"(.+)\._(weight|\w+?_proj)_(\w+)")


def _rename_parts(stored: Layers) -> None:
    """`mlp._weight_qdata` is the `qdata` of `mlp.weight`."""
    for key in list(stored.tensors):
        if match := _PART.fullmatch(key):
            name = f"{match[1]}.{match[2]}".removesuffix(".weight")
            stored.tensors[f"{name}.{match[3]}"] = stored.tensors.pop(key)


def _block(layer: Layer, settings: Settings) -> blocks.Block:
    sizes = settings.get("block_size", list[int]())
    is_whole = all(type(each) is int and each > 0 for each in sizes)
    if not is_whole or len(sizes) != len(layer.shape):
        raise ValueError(f"expected a block_size for {list(layer.shape)}, but got {sizes}")
    return blocks.TENSOR if sizes[-2:] == list(layer.shape[-2:]) else (sizes[-2], sizes[-1])


def _float8(layer: Layer, settings: Settings) -> Found:
    return blocks.float8(layer, layer.codes(".qdata", *FLOAT8S), ".scale", _block(layer, settings))


def _int8(layer: Layer, settings: Settings) -> Found:
    block = _block(layer, settings)
    zeros = blocks.grid(layer, ".zero_point", block, *_ZEROS) if layer.has(".zero_point") else None
    return blocks.int8(layer, layer.codes(".qdata", torch.int8), ".scale", block, zeros)


def _group_size(layer: Layer, settings: Settings) -> int:
    (height, size), shape = _block(layer, settings), settings.get("shape", list(layer.shape))
    if shape != list(layer.shape):
        raise ValueError(f"the config gives {list(layer.shape)}, but its shape is {shape}")
    if height != 1 or layer.depth % size:
        raise unsupported("for 4 bits, the block_size", [height, size])
    return size


def _with_input_scale(layer: Layer, parts: list[Tensor]) -> Found:
    if layer.has(".act_pre_scale"):
        scale = blocks.grid(layer, ".act_pre_scale", (-1, 1), *FLOATS)
        parts = [*parts, scale]
    return "fly.torchao_int4", parts


def _int4(layer: Layer, settings: Settings) -> Found:
    shape = (*layer.experts, layer.depth // _group_size(layer, settings), layer.rows)
    codes = layer.codes(".qdata", torch.int8, torch.uint8, bits=4).view(torch.uint8)
    groups = [layer.take(each, *FLOATS, shape=shape) for each in (".scale", ".zero_point")]
    return _with_input_scale(layer, [codes, *(overwrite(each, each.mT) for each in groups)])


def _from_tiles(words: Tensor, is_amd: bool) -> Tensor:
    """A word has eight codes of one lane of a matrix instruction, from two steps of 16 columns."""
    tiles, outer, _, inner = words.shape
    fields = unpack(words, 4)
    if is_amd:
        # Tile, outer, quarter, row, inner, odd, step, pair.
        codes = fields.reshape(tiles // 2, outer, 4, 16, inner, 2, 2, 2).permute(
            0, 3, 1, 4, 6, 2, 7, 5
        )
    else:
        # Tile, outer, row, pair, inner, odd, step, half.
        codes = fields.reshape(tiles, outer, 8, 4, inner, 2, 2, 2).permute(0, 2, 1, 4, 6, 7, 3, 5)
    return codes.reshape(tiles * 8, -1)


def _spanning(codes: Tensor, size: int) -> float:
    """The share of the groups that reach both ends of the range, of those that are not constant."""
    least, most = codes.unflatten(-1, (-1, size)).aminmax(dim=-1)
    return float((most - least >= 14).sum() / (most > least).sum().clamp(min=1))


def _int4_tiles(layer: Layer, settings: Settings) -> Found:
    """Nothing says whether the tiles are NVIDIA's or AMD's. But a group's scale was chosen so that
    its codes span their range, and read in the wrong order many groups do not."""
    size, words = _group_size(layer, settings), layer.take(".qdata", torch.int32)
    rows = -(-layer.rows // 8) * 8 if words.ndim != 4 else max(len(words) * 8, layer.rows)
    depth = -(-layer.depth // 1024) * 1024
    layer.take(".qdata", shape=(-(-rows // 8), depth // 128, 32, 4))
    groups = layer.take(".scale_and_zero", *FLOATS, shape=(depth // size, rows, 2))
    readings = [
        _from_tiles(words, is_amd)[: layer.rows, : layer.depth]
        for is_amd in (False, True)[: 1 + (rows % 16 == 0)]
    ]
    shares = [_spanning(each, size) for each in readings]
    if len(readings) > 1 and 1 - max(shares) >= (1 - min(shares)) / 4:
        raise ValueError(
            f"its codes do not tell whether NVIDIA's or AMD's tiles hold them: {ADVICE}"
        )
    codes = overwrite(words, pack(readings[shares.index(max(shares))] ^ 8, 4))
    scales, offsets = groups[: layer.depth // size, : layer.rows].permute(2, 1, 0)
    return _with_input_scale(layer, [codes, scales, offsets])


def _unswizzle(layer: Layer, settings: Settings, size: int) -> None:
    """From tiles of 128 x 4 scales."""
    settings.choice("block_size", size, default=size)
    if not settings.get("is_swizzled_scales", False):
        return
    scales, (rows, columns) = (
        layer.take(".scale"),
        (math.prod(layer.shape[:-1]), layer.depth // size),
    )
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.numel() != down * across * 512 or scales.shape[1:][-1:] not in ((), (across * 16,)):
        raise ValueError(
            f"expected swizzled scales of {[down * 32, across * 16]}, but got {describe(scales)}"
        )
    plain = scales.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(down * 128, -1)
    layer.replace(
        ".scale", overwrite(scales, plain[:rows, :columns].unflatten(0, layer.shape[:-1]))
    )


def _nvfp4(layer: Layer, settings: Settings) -> Found:
    _unswizzle(layer, settings, 16)
    overall = ".per_tensor_scale" if layer.has(".per_tensor_scale") else None
    return blocks.nvfp4(layer, "nvfp4", 16, ".qdata", ".scale", overall)


def _mx(layer: Layer, settings: Settings) -> Found:
    _unswizzle(layer, settings, 32)
    element = settings.raw("elem_dtype")
    element = element.get("_data") if isinstance(element, dict) else element
    if element in ("float8_e4m3fn", "float8_e5m2"):
        codes = layer.codes(".qdata", getattr(torch, element))
        return blocks.float8(layer, codes, ".scale", blocks.MX)
    if element in ("fp6_e2m3", "fp6_e3m2"):
        codes = layer.codes(".qdata", torch.uint8)
        layer.replace(".qdata", overwrite(codes, pack(codes & 63, 6)))
    elif element != "float4_e2m1fn_x2":
        raise unsupported("its elem_dtype", element)
    return blocks.mx(layer, f"mx{element}" if "fp6" in element else "mxfp4", ".qdata", ".scale")


_CLASSES: dict[str, Callable[[Layer, Settings], Found]] = {
    "Float8Tensor": _float8,
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _int8,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": _int4_tiles,
    "MXTensor": _mx,
    "NVFP4Tensor": _nvfp4,
}


def _turn(layer: Layer, kind: str, settings: Settings) -> None:
    """The parts lie as the dense experts did, with their inputs first."""
    if _CLASSES[kind] not in (_float8, _int8):
        raise unsupported("for experts that have their inputs first, torchao's class", kind)
    for suffix in filter(layer.has, (".qdata", ".scale", ".zero_point")):
        if (each := layer.take(suffix)).ndim == 3:
            layer.replace(suffix, overwrite(each, each.mT))
    sizes = settings.get("block_size", list[int]())
    sizes[1:] = sizes[:0:-1]


def _read(layer: Layer) -> Found:
    metadata = layer.stored.metadata
    if not (text := metadata.get(f"{layer.name}.weight") or metadata.get(layer.name)):
        raise ValueError("the file's metadata does not describe it: save it again with torchao")
    record = parse(text, "metadata")
    if (kind := record.get("_type", "")) not in _CLASSES:
        raise unsupported("torchao's class", kind, _CLASSES)
    # An optional part that was lost would pass for one that never was.
    for name in record.get("_tensor_data_names", list[object]()):
        if not layer.has(f".{name}"):
            layer.take(f".{name}")
    layer.kind = settings = record.section("_data")
    if layer.experts and layer.stored.slot(layer.names[1]).transposed:
        _turn(layer, kind, settings)
    found = _CLASSES[kind](layer, settings)
    for each in filter(layer.has, _ACTIVATIONS):
        layer.take(each)
    settings.finish(_HARMLESS)
    return found


def _plain(value: object) -> Any:
    """A dtype or a member of an enum by its name, and an object by its class and fields."""
    if not isinstance(value, dict):
        return value
    if not isinstance(data := value.get("_data"), dict):
        return data
    return {"class": value.get("_type")} | {key: _plain(each) for key, each in data.items()}


def _activations(layer: Layer) -> Activations | None:
    if _plain(layer.kind.raw("activation_dtype")) == "float8_e4m3fn":
        return Activations("fp8")
    found = _plain(layer.kind.raw("act_quant_kwargs") or layer.kind.raw("activation_quantization"))
    is_static, mode = layer.has(".act_quant_scale"), None
    match found:
        case None:
            return None
        case "INT8_ASYM_PER_TOKEN" | "int8_asym_per_token":
            mode = "_asymmetric_int8"
        case {"mapping_type": "SYMMETRIC" | "ASYMMETRIC" as mapping, "granularity": {"class": by}}:
            if is_static and not found.get("reduce_range"):
                zero_point = ".act_quant_zero_point" if mapping == "ASYMMETRIC" else None
                return inputs.static_int8(layer, ".act_quant_scale", zero_point)
            if by == "PerRow" and not found.get("reduce_range"):
                mode = "_full_range_int8" if mapping == "SYMMETRIC" else "_asymmetric_int8"
        case {"float8_dtype": "float8_e4m3fn", "granularity": {"class": "PerRow"}}:
            mode = None if found.get("hp_value_lb") or found.get("hp_value_ub") else "fp8"
        case {"elem_dtype": "float8_e4m3fn" | "float4_e2m1fn_x2" as element, "block_size": 32}:
            modes = {"FLOOR": "mxfp{}", "RCEIL": "_mxfp{}_ceil"}
            mode = modes.get(str(found.get("scaling_mode")), "").format(element[5])
        case {"use_dynamic_per_tensor_scale": False, "block_size": 16}:
            if layer.has(".act_per_tensor_scale"):
                return inputs.nvfp4(layer, ".act_per_tensor_scale")
    return inputs.dynamic(mode, "torchao's activations", found)


def scheme(settings: Settings) -> Scheme:
    # The library too believes the metadata.
    settings.finish(
        "quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights"
    )
    return Scheme((".qdata", ".scale_and_zero"), _read, _rename_parts, _activations)
