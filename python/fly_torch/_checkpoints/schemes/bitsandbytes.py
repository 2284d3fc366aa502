"""bitsandbytes, of 4 and 8 bits. A layer of 4 bits has its own settings, as JSON in a tensor."""

import functools
import math

import torch

from fly_torch._checkpoints.schemes import inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme
from fly_torch._checkpoints.schemes.settings import Settings, parse
from fly_torch._formats.format import FLOATS
from fly_torch._nn.activations import Activations

# The layers' own settings come first, as they do in the library.
_HARMLESS = """_load_in_4bit _load_in_8bit load_in_4bit load_in_8bit bnb_4bit_compute_dtype
    bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold
    llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight"""
_STATE = ".weight.quant_state.bitsandbytes__"


def _eight_bits(layer: Layer) -> Found:
    if layer.has(".weight_format") and (order := layer.take(".weight_format")).float().any():
        raise ValueError(
            f"its weight_format {order.tolist()} is one GPU's tiles, and not 0: load it with "
            "bitsandbytes 0.44 and save it again"
        )
    largest = layer.take(".SCB", torch.float32, torch.float16, shape=layer.shape[:-1])
    return "int8", [layer.codes(".weight", torch.int8), largest.float()[..., None] / 127]


def _read(usual: str, layer: Layer) -> Found:
    if layer.has(".SCB") or layer.has(".weight_format"):
        return _eight_bits(layer)
    kind = next((each for each in ("nf4", "fp4") if layer.has(_STATE + each)), usual)
    text = layer.take(_STATE + kind, torch.uint8).flatten()[: 1 << 16]
    state = parse(bytes(text.tolist()), "quant_state")
    state.choice("quant_type", kind, default=kind)
    if (shape := state.get("shape", list(layer.shape))) != list(layer.shape):
        raise ValueError(f"the config gives {list(layer.shape)}, but its quant_state {shape}")
    size = state.choice("blocksize", *(32 << power for power in range(8)))
    absmax = layer.take(".weight.absmax", shape=[-(-math.prod(layer.shape) // size)])
    weight = layer.take(".weight", torch.uint8, torch.int8, *FLOATS)
    parts = [weight.view(torch.uint8) if weight.ndim else weight, absmax]
    parts.append(layer.take(".weight.quant_map"))
    if layer.has(".weight.nested_absmax") or "nested_offset" in state.values:
        state.choice("nested_blocksize", 256, default=256)
        if type(offset := state.raw("nested_offset")) not in (int, float):
            raise ValueError(f"expected its nested_offset to be a number, but got {offset!r}")
        parts += [layer.take(".weight.nested_absmax"), layer.take(".weight.nested_quant_map")]
        parts.append(torch.tensor(offset, dtype=torch.float32))
    state.finish("dtype nested_dtype nested_blocksize")
    return kind, parts


def _activations(settings: Settings, layer: Layer) -> Activations | None:
    if not layer.has(".SCB"):
        return None
    if (threshold := settings.raw("llm_int8_threshold")) != 0:
        what = "outliers that stay in 16 bits, as with an llm_int8_threshold of"
        raise inputs.cannot_follow(what, 6.0 if threshold is None else threshold)
    return Activations("int8")


def scheme(settings: Settings) -> Scheme:
    usual = settings.get("bnb_4bit_quant_type", "fp4")
    settings.finish(_HARMLESS)
    marks = (".weight.absmax", ".weight.quant_map", ".SCB", ".weight_format")
    activations = functools.partial(_activations, settings)
    return Scheme(marks, functools.partial(_read, usual), activations=activations)
