"""The tensors of a diffusion model that is one file, under whatever names they have there."""

import json
import math
from pathlib import Path

from torch import Tensor, nn

from fly_torch._checkpoints import schemes
from fly_torch._checkpoints.diffusion.weights import Weight
from fly_torch._checkpoints.gguf_files import GgufFile
from fly_torch._checkpoints.safetensors_files import map_tensors
from fly_torch._checkpoints.stored import Layers

PREFIX = "model.diffusion_model."
# ComfyUI's converter reshapes a tensor whose rows hold no whole blocks.
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
# Descriptions of the file. The model's settings are in diffusers' config.
_UNUSED_KEYS = ("general.", "split.", "quantize.", "modelspec.", "license", "model_version")
# A whole pipeline's file has its other models too.
_OTHER_MODELS = ("vae", "first_stage_model", "text_encoders", "cond_stage_model", "conditioner")
NF4_STATE = ".weight.quant_state.bitsandbytes__"


def _own_names(names: list[str]) -> list[str]:
    is_pipeline = any(name.startswith(PREFIX) for name in names)
    return [each for each in names if not (is_pipeline and each.split(".")[0] in _OTHER_MODELS)]


def read_gguf(file: GgufFile) -> dict[str, Weight]:
    weights = {name: Weight(it.format, it.shape, [it.data]) for name, it in file.tensors.items()}
    for key, value in file.keys.items():
        if (name := key.removeprefix(_ORIGINAL_SHAPE)) != key and name in weights:
            weight, shape = weights[name], value.tolist() if hasattr(value, "tolist") else value
            if not _is_shape(shape) or math.prod(shape) != math.prod(weight.shape):
                raise ValueError(f"{key} is {shape}, but the tensor is {list(weight.shape)}")
            if tuple(shape) != weight.shape:
                weights[name] = Weight.dense(weight.decoded().view(shape))
        elif not key.startswith(_UNUSED_KEYS):
            raise ValueError(
                f"{file.path} has the key {key}, which is not supported: remove it only if it "
                "changes no result"
            )
    return {name: weights[name] for name in _own_names([*weights])}


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(each) is int and 0 < each < 2**31 for each in value)


def _layer_like(key: str, state: Tensor) -> nn.Linear:
    try:
        shape = json.loads(bytes(state.tolist()))["shape"]
    except (KeyError, RecursionError, TypeError, ValueError):
        shape = None
    if not _is_shape(shape) or len(shape) != 2:
        raise ValueError(f"{key} is damaged: it gives no shape of a linear layer's weight")
    return nn.Linear(shape[1], shape[0], bias=False, device="meta")


def read_safetensors(path: Path) -> dict[str, Weight]:
    """bitsandbytes' layers describe themselves, so they are read before the model is known."""
    tensors = map_tensors([path])
    tensors = {name: tensors[name] for name in _own_names([*tensors])}
    layers = {
        key.split(NF4_STATE)[0]: _layer_like(key, it)
        for key, it in tensors.items()
        if NF4_STATE in key
    }
    model = nn.Module()
    for name, layer in layers.items():
        *path_to, own = name.split(".")
        parent = model
        for step in path_to:
            parent = parent._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
        parent._modules[own] = layer
    parts = {key: tensors.pop(key) for key in [*tensors] if key.partition(".weight")[0] in layers}
    stored = Layers(model, parts, own_names=True)
    schemes.read_layers({"quant_method": "bitsandbytes"}, stored)
    weights = {key: Weight.dense(each) for key, each in (tensors | stored.tensors).items()}
    for name, packed in stored.layers.items():
        weights[f"{name}.weight"] = Weight(packed.format, tuple(packed._shape), packed.parts)
    return weights
