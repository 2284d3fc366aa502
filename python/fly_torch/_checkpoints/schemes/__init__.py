"""Where each library keeps the parts of a layer, and which format they are in."""

import re
from collections.abc import Callable
from typing import Any

from fly_torch._checkpoints.schemes import (
    auto_round,
    awq,
    bitnet,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    hqq,
    inputs,
    modelopt,
    quark,
    torchao,
)
from fly_torch._checkpoints.schemes.layer import Layer, Scheme, overwrite
from fly_torch._checkpoints.schemes.settings import Settings
from fly_torch._checkpoints.stored import Layers
from fly_torch._nn.activations import CHECKPOINT


def _gpt_oss(settings: Settings) -> Scheme:
    settings.finish()
    marks = ("_blocks", "_scales")
    return Scheme(marks, lambda layer: ("mxfp4", [layer.take(each) for each in marks]))


def _gptq(settings: Settings) -> Scheme:
    """GPTQModel names the search as the method, whichever layout it then stores."""
    is_awq = settings.raw("checkpoint_format|format") in awq.LAYOUTS
    return awq.scheme(settings) if is_awq else gptq.scheme(settings)


_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": _gptq,
    "awq": awq.scheme,
    **dict.fromkeys(("auto-round", "intel/auto-round"), auto_round.scheme),
    "compressed-tensors": compressed_tensors.scheme,
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8"), fp8.scheme),
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), modelopt.scheme
    ),
    "quark": quark.scheme,
    **dict.fromkeys(
        ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"), bitsandbytes.scheme
    ),
    "bitnet": bitnet.scheme,
    "hqq": hqq.scheme,
    "torchao": torchao.scheme,
    "mxfp4": _gpt_oss,
}
# The first checkpoints of some libraries name no method.
_TELLING_KEYS = {
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "bitsandbytes"),
    **dict.fromkeys(("quant_algo", "quantization"), "modelopt"),
}
# The KV cache is never quantised here, and activations only when the user asks.
_ACTIVATION_SCALES = re.compile(
    r"([._](input|output)_(global_)?(scale|scale_2|zero_point)|[._]activation_scale|\.input_scale_ub"
    r"|\.qscale_act|\.(q|k|v|kv|prob)_(global_)?(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)


def _fused_experts(stored: Layers) -> list[str]:
    """The projections whose codes are in one tensor, which lies as the dense one did. This turns
    those that have their inputs first. A square one lies as its neighbour does, or else as
    the model's own."""
    tensors = stored.tensors
    names = [
        key
        for key, each in tensors.items()
        if key.endswith("_proj") and each.ndim == 3 and each.element_size() == 1
    ]
    names = [name for name in names if not stored.is_unused(name)]
    has_inputs_first: dict[str, bool] = {}
    for name in names:
        (rows, columns), (own_name, shape) = tensors[name].shape[-2:], stored.find(name)
        if rows != columns:
            has_inputs_first[name.rpartition(".")[0]] = columns == shape[-2]
        elif slot := stored.places.slots.get(own_name):
            has_inputs_first.setdefault(name.rpartition(".")[0], slot.transposed)
    turned = {module for module, is_first in has_inputs_first.items() if is_first}
    prefixes = tuple(names)
    for key, tensor in tensors.items() if turned else ():
        if tensor.ndim == 3 and key.rpartition(".")[0] in turned and tensor.numel():
            is_packed = key.startswith(prefixes) and not key.endswith("bias")
            # FBGEMM's scales for the rows of `down_proj` lie as a packed weight's do.
            if is_packed and not (key.endswith("down_proj_scale") and tensor.shape[-1] == 1):
                tensors[key] = overwrite(tensor, tensor.mT)
    return names


def _refuse_named_activations(settings: Settings) -> None:
    """AutoRound and GPTQModel may add them to the settings of a library that has none."""
    bits, named = settings.raw("act_bits"), settings.raw("activation")
    if named or (isinstance(bits, int) and bits < 16):
        key = "activation" if named else "act_bits"
        raise inputs.cannot_follow(f"the setting {key}", named or bits)


def read_layers(values: dict[str, Any], stored: Layers) -> None:
    settings = Settings(values)
    guess = next((method for key, method in _TELLING_KEYS.items() if key in values), None)
    method = settings.choice("quant_method", *_SCHEMES, default=guess)
    scheme, tensors = _SCHEMES[method](settings), stored.tensors
    follows = stored.asked == CHECKPOINT
    if follows and scheme.activations is None:
        _refuse_named_activations(settings)
    scheme.prepare(stored)
    names = dict.fromkeys(
        key.removesuffix(mark) for key in tensors for mark in scheme.marks if key.endswith(mark)
    )
    for name in names | dict.fromkeys(_fused_experts(stored)):
        if stored.is_unused(name):
            continue
        layer = Layer(name, stored)
        try:
            format, parts = scheme.read(layer)
            has_inputs = follows and not layer.is_instance("Embedding")
            activations = scheme.activations(layer) if has_inputs and scheme.activations else None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        for key in layer.taken:
            del tensors[key]
        stored.add(name, format, parts, None, activations)
    for key in [*filter(_ACTIVATION_SCALES.search, tensors)]:
        if not stored.names.route(key):
            del tensors[key]
