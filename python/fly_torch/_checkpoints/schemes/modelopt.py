"""NVIDIA's ModelOpt, with its settings in config.json or in hf_quant_config.json."""

from typing import NamedTuple

import torch

from fly_torch._checkpoints.schemes import blocks, inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name, named
from fly_torch._checkpoints.schemes.settings import Settings, unsupported
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.microscaling import E4M3
from fly_torch._nn.activations import Activations

_FP8 = {"fp8": blocks.TENSOR, "fp8_per_channel_per_token": blocks.ROW, "mxfp8": blocks.MX}
_NVFP4 = ("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8")
_MXFP4 = ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8")
_ALGORITHMS = (*_FP8, "fp8_pb_wo", *_NVFP4, *_MXFP4, "w8a16")
# `config_groups` says again what `quant_algo` does.
_HARMLESS = """config_groups quant_library kv_cache_scheme kv_cache_quant_algo
    kv_cache_schema_version kv_cache_quantized_layers kv_cache_deployment_supported"""
_DYNAMIC = {"fp8_per_channel_per_token": "fp8", "mxfp8": "_mxfp8_ceil", "mxfp4": "_mxfp4_ceil"}
_SCALE = ".weight_scale"


class Kind(NamedTuple):
    algorithm: str
    group_size: int | None


def _read(layer: Layer, kind: Kind) -> Found:
    algorithm, size = kind
    if algorithm in _NVFP4:
        return blocks.nvfp4(layer, "nvfp4", size or 16, ".weight", _SCALE, f"{_SCALE}_2")
    if "mx" in algorithm and size not in (None, 32):
        raise unsupported(f"for {algorithm}, the group_size", size, [32])
    if algorithm in _MXFP4:
        return blocks.mx(layer, "mxfp4", ".weight", _SCALE)
    if algorithm == "w8a16":
        return blocks.int8(layer, layer.codes(".weight", torch.int8), _SCALE, blocks.ROW, None)
    block = _FP8.get(algorithm, (size or 128, size or 128))
    return blocks.float8(layer, layer.codes(".weight", E4M3), _SCALE, block)


def _activations(layer: Layer) -> Activations | None:
    algorithm = layer.kind.algorithm
    if algorithm.endswith("fp8") and algorithm not in _DYNAMIC:
        return inputs.static_fp8(layer)
    if algorithm == "nvfp4":
        if layer.kind.group_size not in (None, 16):
            raise inputs.cannot_follow("NVFP4 with a group_size of", layer.kind.group_size)
        return inputs.nvfp4(layer, ".input_scale")
    return Activations(_DYNAMIC[algorithm]) if algorithm in _DYNAMIC else None


def _kind(settings: Settings) -> Kind:
    kind = Kind(settings.choice("quant_algo", *_ALGORITHMS), settings.group_size("group_size"))
    settings.finish(_HARMLESS)
    return kind


def _mixed(settings: Settings) -> Scheme:
    """The layers that predict further tokens may be of any kind: they are never read."""
    own, refusals = [], {}
    for name, each in settings.sections("quantized_layers").items():
        try:
            own.append((named(name), _kind(each)))
        except ValueError as error:
            refusals[name] = error
    settings.finish(_HARMLESS, "group_size")
    if not own:
        missing = ValueError("the quant_algo MIXED_PRECISION needs the setting quantized_layers")
        raise next(iter(refusals.values()), missing)

    def refuse_if_used(stored: Layers) -> None:
        for name, error in refusals.items():
            if not stored.is_unused(name):
                raise error

    return Scheme((_SCALE,), by_name(_read, own[0][1], own), refuse_if_used, _activations)


def scheme(settings: Settings) -> Scheme:
    if "quantization" in settings.values:
        inner = settings.section("quantization")
        settings.finish(_HARMLESS, "quant_algo group_size quantized_layers")
        settings = inner
    if settings.get("quant_algo", "").lower() != "mixed_precision":
        return Scheme((_SCALE,), by_name(_read, _kind(settings), []), activations=_activations)
    return _mixed(settings)
