"""Finds the config and the tensors of a diffusers model, in a folder or for a single file."""

import os
from pathlib import Path
from typing import Any

from fly_torch._checkpoints import saved, schemes
from fly_torch._checkpoints.diffusion import conversion, single_files
from fly_torch._checkpoints.diffusion.models import Builder, Options
from fly_torch._checkpoints.diffusion.weights import Weight
from fly_torch._checkpoints.gguf_files import GgufFile
from fly_torch._checkpoints.quantizer import FlyConfig, is_ours
from fly_torch._checkpoints.safetensors_files import Folder, map_tensors
from fly_torch._checkpoints.stored import Layers

_STEM = "diffusion_pytorch_model"


def _config_for(path: Path, weights: dict[str, Weight], given: Any, hub: Options) -> Options | None:
    if isinstance(given, dict):
        return dict(given)
    if given is None:
        beside = Folder(str(path.parent), {}).read_json("config.json") or {}
        if "_class_name" in beside:
            return beside
        if "model_type" in beside and path.suffix != ".gguf":
            raise ValueError(f"{path} is a file of a transformers model: give its folder")
    source = conversion.usual_repository(weights) if given is None else os.fspath(given)
    if source is None:
        return None
    if (file := Path(source)).is_file():
        return Folder(str(file.parent), {}).read_json(file.name) or {}
    # A revision is that of the weights' repository.
    hub = {name: value for name, value in hub.items() if name != "revision"}
    for subfolder in dict.fromkeys([hub.get("subfolder") or "", "transformer", "unet", ""]):
        if config := Folder(source, hub | {"subfolder": subfolder}).read_json("config.json"):
            return config
    raise FileNotFoundError(
        f"{source} has no config.json for {path.name}: give `config`, a folder or repository "
        "that has one"
    )


def load_file(folder: Folder, file: GgufFile | None, repack: bool, options: Options) -> Any:
    """With no GGUF file, the folder's source is a safetensors file."""
    path = Path(folder.source) if file is None else file.path
    weights = single_files.read_safetensors(path) if file is None else single_files.read_gguf(file)
    config = _config_for(path, weights, options.pop("config", None), folder.hub)
    if config is None:
        name = f" ({str(file.keys.get('general.architecture'))[:80]!r})" if file else ""
        raise ValueError(
            f"the architecture of {path}{name} is not supported: if it is a diffusion model, give "
            "`config`, a folder or repository with its config.json"
        )
    builder = Builder(config, {key: each.parts[0] for key, each in weights.items()}, options)
    return builder.finish(conversion.read_layers(path, weights, builder.model), str(path), repack)


def _files(folder: Folder, variant: str | None) -> list[str]:
    if variant and folder.find(index := f"{_STEM}.safetensors.index.{variant}.json"):
        return folder._shards(index)
    return folder.weights([f"{_STEM}.{variant}.safetensors" if variant else f"{_STEM}.safetensors"])


def load_folder(folder: Folder, repack: bool, options: Options, kind: Any = None) -> Any:
    if (config := folder.read_json("config.json")) is None:
        raise ValueError(
            f"{folder.source} is a whole pipeline: name the subfolder of one of its models, such "
            'as "transformer"'
        )
    files = _files(folder, options.pop("variant", None))
    metadata: dict[str, str] = {}
    tensors = map_tensors(files, metadata, folder.homes)
    builder = Builder(config, tensors, options, kind)
    builder.model._fix_state_dict_keys_on_load(tensors)
    layers = Layers(builder.model, tensors, own_names=True)
    layers.files, layers.metadata, layers.asked = files, metadata, builder.activations
    if not isinstance(settings := config.get("quantization_config") or {}, dict):
        raise ValueError(f"expected quantization_config to be an object, but got {settings!r}")
    # The first NF4 models were saved before diffusers had settings for them.
    if not settings and any(single_files.NF4_STATE in key for key in tensors):
        settings = {"quant_method": "bitsandbytes"}
    if not settings or is_ours(settings):
        saved.read_layers(FlyConfig.from_dict(settings), layers)
    else:
        schemes.read_layers(settings, layers)
    return builder.finish(layers, folder.source, repack)
