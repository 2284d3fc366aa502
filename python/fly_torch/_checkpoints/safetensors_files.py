"""A folder or a hub repository of safetensors files."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from fly_torch._checkpoints.schemes import Layer, find_scheme
from fly_torch._checkpoints.stored import Checkpoint

# Activations are never quantised here.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "output_scale")


def _find(source: str, name: str, hub: dict[str, Any]) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)


def _read_json(path: str) -> Any:
    try:
        return json.loads(Path(path).read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _map_tensors(source: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    index = _find(source, "model.safetensors.index.json", hub)
    names = (
        sorted(set(_read_json(index)["weight_map"].values())) if index else ["model.safetensors"]
    )
    tensors: dict[str, Tensor] = {}
    for name in names:
        if not (path := _find(source, name, hub)):
            reason = "" if index else " (pickled checkpoints are never read)"
            raise FileNotFoundError(f"{source} has no {name}{reason}")
        try:
            tensors |= safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    return tensors


def read(source: str, hub: dict[str, Any]) -> Checkpoint:
    config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub)
    settings = vars(config).pop("quantization_config", None) or {}
    if not settings and (beside := _find(source, "quantize_config.json", hub)):
        settings = {"quant_method": "gptq"} | _read_json(beside)
    scheme = find_scheme(settings)
    checkpoint = Checkpoint(config, _map_tensors(source, hub))
    tensors = checkpoint.tensors
    names = {
        key.removesuffix(mark) for key in tensors for mark in scheme.marks if key.endswith(mark)
    }
    if not names:
        raise ValueError(
            f"{source} has no packed layer in {settings.get('quant_method', 'any format')}: "
            "load a plain model with transformers, and call fly_torch.quantize_"
        )
    for name in sorted(names):
        layer = Layer(name, tensors, depth=checkpoint.find(name)[1][-1])
        checkpoint.add(name, *scheme.read(settings, layer))
        layer.take_present(*(f".{each}" for each in _ACTIVATION_SCALES))
        for key in tensors:
            if key.startswith(f"{name}."):
                raise ValueError(f"the tensor {key} belongs to a scheme that is not supported")
    return checkpoint
