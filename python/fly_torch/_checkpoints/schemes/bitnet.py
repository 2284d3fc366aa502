"""BitNet, as transformers runs it."""

import functools

import torch
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fly_torch._checkpoints.schemes import blocks
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, overwrite
from fly_torch._checkpoints.schemes.settings import Settings
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import pack_ternary
from fly_torch._nn.activations import CHECKPOINT, Activations

_SCALE = ".weight_scale"
_INPUTS = Activations("int8")


def _read(multiplies: bool, layer: Layer) -> Found:
    codes = layer.take(".weight", torch.uint8, shape=(layer.rows // 4, layer.depth))
    scale = blocks.grid(layer, _SCALE, blocks.TENSOR, *FLOATS).float().flatten()
    # That class adds its bias before it multiplies.
    if multiplies and (bias := layer.stored.tensors.get(f"{layer.name}.bias")) is not None:
        layer.replace(".bias", bias * scale)
    return "bitnet", [codes, scale if multiplies else scale.reciprocal()]


def _round_weights(skipped: list[str] | None, stored: Layers) -> None:
    """An online layer stores dense weights, and rounds them whenever it runs."""
    model = stored.skeleton
    skipped = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    for name in [key.removesuffix(".weight") for key in stored.tensors if key.endswith(".weight")]:
        if not stored.places.find(name) or not isinstance(stored.module_of(name), torch.nn.Linear):
            continue
        if should_convert_module((layer := Layer(name, stored)).names[1], skipped):
            weight = layer.take(".weight", *FLOATS, shape=layer.shape)
            factor = weight.float().abs().mean().clamp(min=1e-5).reciprocal()
            codes = pack_ternary(((weight.float() * factor).round().clamp(-1, 1) + 1).byte())
            del stored.tensors[f"{name}.weight"]
            parts = [overwrite(weight, codes), factor.reciprocal().view(1)]
            stored.add(name, "bitnet", parts, None, _INPUTS if stored.asked == CHECKPOINT else None)


def scheme(settings: Settings) -> Scheme:
    kind = settings.choice("linear_class", "bitlinear", "autobitlinear", default="bitlinear")
    mode = settings.choice("quantization_mode", "offline", "online", default="offline")
    skipped = settings.optional("modules_to_not_convert", list)
    settings.finish("rms_norm_eps")
    if (kind, mode) == ("autobitlinear", "online"):
        names = skipped and [*map(str, skipped)]
        return Scheme((), functools.partial(_read, True), functools.partial(_round_weights, names))
    read = functools.partial(_read, kind == "autobitlinear")
    return Scheme((_SCALE,), read, activations=lambda _layer: _INPUTS)
