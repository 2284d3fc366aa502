"""Reads a checkpoint, and has transformers make the model of it."""

import os
import warnings
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import is_peft_available
from transformers.utils.hub import cached_file

from fly_torch._checkpoints import configs, diffusion, gguf_files, gguf_models, saved, schemes
from fly_torch._checkpoints.accounting import check_tensors, find_quantised, refuse_missing
from fly_torch._checkpoints.errors import NotPacked
from fly_torch._checkpoints.quantizer import FlyConfig, is_ours
from fly_torch._checkpoints.repacking import repack_all
from fly_torch._checkpoints.safetensors_files import Folder, map_tensors
from fly_torch._checkpoints.skeletons import model_class
from fly_torch._checkpoints.stored import Checkpoint

Options = dict[str, Any]
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)


def _given_config(hub: Options, options: Options) -> Any:
    given = options.pop("config")
    is_path = isinstance(given, str | os.PathLike)
    return configs.read_config(given, hub, options) if is_path else given


def _read_gguf(file: gguf_files.GgufFile, hub: Options, options: Options) -> Checkpoint:
    checkpoint = gguf_models.read(file)
    if options.get("config") is not None:
        checkpoint.config = configs.without_settings(_given_config(hub, options))
    for key in [key for key in options if "dtype" not in key and hasattr(checkpoint.config, key)]:
        setattr(checkpoint.config, key, options.pop(key))
    return checkpoint


def _read_safetensors(folder: Folder, activations: str | None, options: Options) -> Checkpoint:
    source, hub = folder.source, folder.hub
    given = None if options.get("config") is None else _given_config(hub, options)
    stored = folder.read_json("config.json") or (given.to_dict() if given else None)
    if stored is None:
        raise FileNotFoundError(f"{source} has no config.json")
    # The user's config may correct the file's settings, but need not repeat them.
    own = getattr(given, "quantization_config", None)
    has_own = own and not is_ours(own)
    settings = configs.find_settings(given.to_dict() if given and has_own else stored, folder)
    files = folder.weights(configs.file_names(stored, settings, options.pop("variant", None)))
    metadata: dict[str, str] = {}
    tensors = map_tensors(files, metadata, folder.homes)
    configs.check_depth(stored, len(tensors))
    config = configs.without_settings(given or configs.read_config(source, hub, options))
    extra = filter(None, map(folder.find, getattr(type(config), "extra_files", ())))
    tensors |= map_tensors(each for each in extra if each not in files)
    if options.get("disable_mmap"):
        tensors = {key: each.clone() for key, each in tensors.items()}

    # What `quantize_` made had no settings at first.
    ours = FlyConfig.from_dict(settings) if not settings or is_ours(settings) else None
    own_names = ours is not None and ours.version > 1
    checkpoint = Checkpoint(config, tensors, own_names, options.get("key_mapping"))
    checkpoint.files, checkpoint.metadata = files, metadata
    checkpoint.asked = activations
    checkpoint.unused += configs.unused_layers(stored, config)
    count = len(tensors)
    if ours is None:
        schemes.read_layers(settings, checkpoint)
    else:
        saved.read_layers(ours, checkpoint)
    if len(tensors) == count and not checkpoint.layers:
        if key := find_quantised(checkpoint):
            raise ValueError(
                f"{key} belongs to a quantised layer, but the config of {source} has "
                + (f"the method {settings.get('quant_method')}" if settings else "no settings")
                + ": correct its quantization_config"
            )
        raise NotPacked(
            f"{source} has no packed layer in {settings.get('quant_method', 'any format')}: load "
            "a plain model with transformers, and `quantization_config=fly_torch.FlyConfig(...)`"
        )
    return checkpoint


def _read_generation_config(model: Any, folder: Folder) -> None:
    try:
        if (stored := folder.read_json("generation_config.json")) is not None:
            model.generation_config = GenerationConfig.from_dict(stored)
    except ValueError as error:
        warnings.warn(f"generating with the model's defaults: {error}", stacklevel=4)


def _pack_dense(source: str, hub: Options, activations: str | None, options: Options) -> Any:
    if not is_ours(settings := options.pop("quantization_config")):
        raise ValueError(f"expected quantization_config to be a FlyConfig, but got {settings!r}")
    settings = FlyConfig.from_dict(settings) if isinstance(settings, dict) else settings
    settings = settings._with(activations)
    is_given = options.get("config") is not None
    config = _given_config(hub, options) if is_given else configs.read_config(source, hub, options)
    options |= {"config": config, "quantization_config": settings, "use_safetensors": True}
    return model_class(config).from_pretrained(source, **hub, **options)


def _make_model(checkpoint: Checkpoint, repack: bool, options: Options) -> tuple[Any, Options]:
    checkpoint.complete()
    check_tensors(checkpoint, options.get("ignore_mismatched_sizes", False))
    if repack:
        repack_all(checkpoint.layers)
    settings = FlyConfig.from_dict({})
    settings._checkpoint = checkpoint
    options = options | {"config": checkpoint.config, "quantization_config": settings}
    model, report = type(checkpoint.skeleton).from_pretrained(
        None, state_dict=checkpoint.tensors, **options | {"output_loading_info": True}
    )
    refuse_missing(report["missing_keys"])
    return model, report


def take_hub_options(options: Options) -> Options:
    return {name: options.pop(name) for name in _HUB_OPTIONS if name in options}


def _map_gguf(source: str, name: str | None, hub: Options) -> gguf_files.GgufFile | None:
    if not name:
        return gguf_files.map_file(Path(source)) if source.endswith(".gguf") else None
    files = [cached_file(source, each, **hub) for each in gguf_files.file_names(name)]
    return gguf_files.map_file(Path(str(files[0])))


def load(
    source: str, gguf_file: str | None, repack: bool, activations: str | None, options: Options
) -> Any:
    hub = take_hub_options(options)
    folder, file = Folder(source, hub), _map_gguf(source, gguf_file, hub)
    if diffusion.is_diffusion(folder, file):
        return diffusion.load(folder, file, repack, options | {"activations": activations})
    if options.get("quantization_config") is not None:
        return _pack_dense(source, hub, activations, options)
    if file is not None:
        checkpoint = _read_gguf(file, hub, options)
        checkpoint.asked = activations
        model, report = _make_model(checkpoint, repack, options)
    else:
        checkpoint = _read_safetensors(folder, activations, options)
        model, report = _make_model(checkpoint, repack, options)
        if model.can_generate() and options.get("generation_config") is None:
            _read_generation_config(model, folder)
        # As transformers does.
        if is_peft_available() and folder.find("adapter_config.json"):
            model.load_adapter(source, options.get("adapter_name"), adapter_kwargs=hub)
    model.config.name_or_path = model.name_or_path = source
    return (model, report) if options.get("output_loading_info") else model
