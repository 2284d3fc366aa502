"""Where each library keeps the parts of a layer, and which format they are in."""

import fnmatch
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.stored import Layers

Config = dict[str, Any]
# The format, the parts, and any order of their columns.
Found = tuple[str, list[Tensor]] | tuple[str, list[Tensor], Tensor]


@dataclass
class Layer:
    """The stored tensors of one layer. What is taken leaves the checkpoint's others."""

    name: str
    tensors: dict[str, Tensor]
    # The columns of its weight, as the model has them.
    depth: int

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def take(self, suffix: str) -> Tensor:
        if not self.has(suffix):
            raise ValueError(f"the tensor {self.name}{suffix} is missing")
        return self.tensors.pop(self.name + suffix)

    def take_present(self, *suffixes: str) -> list[Tensor]:
        return [self.take(suffix) for suffix in suffixes if self.has(suffix)]


def _supported(what: str, value: object, *known: object) -> None:
    if value not in known:
        raise ValueError(
            f"{what} {value!r} is not supported: expected {' or '.join(map(repr, known))}"
        )


def _unless_in_order(g_idx: list[Tensor], groups: int) -> list[Tensor]:
    """Without indices, a kernel reads each scale once for its whole group."""
    return [
        each
        for each in g_idx
        if len(each) % groups
        or not torch.equal(each.long(), torch.arange(len(each)) // (len(each) // groups))
    ]


def _gptq(config: Config, layer: Layer) -> Found:
    kind = config.get("checkpoint_format") or config.get("format") or "gptq"
    _supported("the GPTQ format", kind, "gptq", "gptq_v2")
    parts = [layer.take(suffix) for suffix in (".qweight", ".qzeros", ".scales")]
    g_idx = [layer.take(".g_idx")] if config.get("desc_act") else layer.take_present(".g_idx")
    # A `dynamic` entry may give a layer bits of its own.
    bits = parts[0].shape[0] * 32 // layer.depth if config.get("dynamic") else config.get("bits")
    _supported("the GPTQ bit width", bits, 2, 3, 4, 8)
    return f"{kind}_int{bits}", parts + _unless_in_order(g_idx, len(parts[2]))


def _awq(config: Config, layer: Layer) -> Found:
    _supported(
        "the AWQ version",
        str(config.get("version") or config.get("format") or "gemm").lower(),
        "gemm",
    )
    _supported("the AWQ bit width", config.get("bits", 4), 4)
    return "awq", [layer.take(suffix) for suffix in (".qweight", ".qzeros", ".scales")]


_COMPRESSIONS = (
    *("pack-quantized", "int-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    "mxfp8-quantized",
)


def _compressed_tensors(config: Config, layer: Layer) -> Found:
    groups = list(config.get("config_groups", {}).values())
    kinds = {group.get("format") or config.get("format") for group in groups}
    for kind in kinds:
        _supported("the compressed-tensors format", kind, *_COMPRESSIONS)
    _supported("the transform", config.get("transform_config") or None, None)
    _supported(
        "the sparse format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense"
    )
    is_packed = not layer.has(".weight") and any("pack" in str(kind) for kind in kinds)
    weight = layer.take(".weight_packed" if is_packed else ".weight")
    scales = layer.take(".weight_scale")
    layer.take_present(".weight_shape")
    if weight.dtype == torch.float8_e4m3fn:
        return "mxfp8_e4m3", [weight, scales]
    if weight.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
        return "nvfp4_ct", [weight, scales, layer.take(".weight_global_scale")]
    if weight.dtype == torch.uint8:
        return "mxfp4", [weight, scales]
    bits = weight.shape[-1] * weight.element_size() * 8 // layer.depth
    _supported("the compressed-tensors bit width", bits, 4, 8)
    weights = [group.get("weights") or {} for group in groups]
    zeros = layer.take_present(".weight_zero_point")
    if not zeros and not any(each.get("symmetric", True) for each in weights):
        layer.take(".weight_zero_point")
    g_idx = layer.take_present(".weight_g_idx")
    if not g_idx and all(each.get("actorder") == "group" for each in weights):
        layer.take(".weight_g_idx")
    return f"int{bits}", [weight, scales, *zeros, *_unless_in_order(g_idx, scales.shape[-1])]


def _bitsandbytes(config: Config, layer: Layer) -> Found:
    _supported("bitsandbytes' load_in_8bit", bool(config.get("load_in_8bit")), False)
    kind = config.get("bnb_4bit_quant_type", "fp4")
    state = json.loads(bytes(layer.take(f".weight.quant_state.bitsandbytes__{kind}").tolist()))
    parts = [layer.take(".weight").view(torch.uint8)]
    parts += [layer.take(".weight.absmax"), layer.take(".weight.quant_map")]
    if "nested_offset" in state:
        parts += [layer.take(".weight.nested_absmax"), layer.take(".weight.nested_quant_map")]
        parts.append(torch.tensor(state["nested_offset"], dtype=torch.float32))
    return kind, parts


def _quark(config: Config, layer: Layer) -> Found:
    own = config.get("layer_quant_config", {}).items()
    chosen = next((each for pattern, each in own if fnmatch.fnmatch(layer.name, pattern)), None)
    spec = (chosen or config.get("global_quant_config", {})).get("weight")
    if not isinstance(spec, dict):
        raise ValueError(f"Quark's weights in several stages or none are not supported: {spec}")
    export = config.get("export", {})
    _supported(
        "Quark's weight format", export.get("weight_format", "real_quantized"), "real_quantized"
    )
    for algorithm in config.get("algo_config") or []:
        _supported(
            "Quark's online rotation",
            bool(algorithm.get("online_r1_rotation") or algorithm.get("r4")),
            False,
        )
    kind = spec.get("dtype")
    _supported(
        "Quark's dtype",
        kind,
        "fp4",
        "fp6_e2m3",
        "fp6_e3m2",
        "fp8_e4m3",
        "fp8_e5m2",
        "uint4",
        "int4",
    )
    weight, scales = layer.take(".weight"), layer.take(".weight_scale")
    if "int" not in str(kind):
        _supported("Quark's scale format", spec.get("scale_format"), "e8m0")
        layer.take_present(".weight_zero_point")
        return f"mx{kind}", [weight, scales]
    _supported("Quark's scheme", spec.get("qscheme"), "per_group")
    _supported("Quark's pack method", export.get("pack_method", "reorder"), "reorder")
    codes = [weight, layer.take(".weight_zero_point")]
    if kind == "int4":
        # Adding 8 to each signed code and zero point leaves their difference.
        codes = [each.view(torch.uint8).bitwise_xor_(0x88).view(torch.int32) for each in codes]
    return "awq", [*codes, scales]


def _gpt_oss(_config: Config, layer: Layer) -> Found:
    if layer.has("_bias"):
        layer.tensors[f"{layer.name}.bias"] = layer.take("_bias")
    return "mxfp4", [layer.take("_blocks"), layer.take("_scales")]


class Scheme(NamedTuple):
    # The endings of the names that only a packed layer has.
    marks: tuple[str, ...]
    read: Callable[[Config, Layer], Found]


_SCHEMES = {
    "gptq": Scheme((".qweight", ".qzeros", ".B"), _gptq),
    "awq": Scheme((".qweight", ".qzeros"), _awq),
    "compressed-tensors": Scheme((".weight_packed", ".weight_scale"), _compressed_tensors),
    "bitsandbytes": Scheme((".weight.absmax", ".weight.quant_map", ".SCB"), _bitsandbytes),
    "quark": Scheme((".weight_scale", ".weight_zero_point"), _quark),
    "mxfp4": Scheme(("_blocks", "_scales"), _gpt_oss),
}


# Activations are never quantised here.
_ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale")


def read_layers(config: Config, layers: Layers) -> None:
    # The first bitsandbytes checkpoints name no method.
    method = config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else None)
    _supported("the quantisation method", method, *_SCHEMES)
    scheme, tensors = _SCHEMES[method], layers.tensors
    names = {
        key.removesuffix(mark) for key in tensors for mark in scheme.marks if key.endswith(mark)
    }
    for name in sorted(names):
        if not layers.is_unused(name):
            layer = Layer(name, tensors, depth=layers.shape_of(name)[-1])
            layers.add(name, *scheme.read(config, layer))
            layer.take_present(*_ACTIVATION_SCALES)
