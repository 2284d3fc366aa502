"""Reads a checkpoint, and has transformers make the model of it."""

import os
import warnings
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils.hub import cached_file

from fly_torch._checkpoints import configs, gguf_files, gguf_models, saved, schemes
from fly_torch._checkpoints.accounting import check_tensors, refuse_missing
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


def _read_gguf(source: str, name: str | None, hub: Options, options: Options) -> Checkpoint:
    files = (
        [cached_file(source, each, **hub) for each in gguf_files.file_names(name)] if name else []
    )
    checkpoint: Checkpoint = gguf_models.read(Path(str(files[0]) if files else source))
    if options.get("config") is not None:
        checkpoint.config = configs.without_settings(_given_config(hub, options))
    for key in [key for key in options if "dtype" not in key and hasattr(checkpoint.config, key)]:
        setattr(checkpoint.config, key, options.pop(key))
    return checkpoint


def _read_safetensors(source: str, hub: Options, options: Options) -> Checkpoint:
    folder = Folder(source, hub)
    given = None if options.get("config") is None else _given_config(hub, options)
    stored = folder.read_json("config.json") or (given.to_dict() if given else None)
    if stored is None:
        raise FileNotFoundError(f"{source} has no config.json")
    # The user's config may correct the file's settings, but need not repeat them.
    has_own = getattr(given, "quantization_config", None) and not is_ours(given.quantization_config)  # type: ignore[union-attr]
    settings = configs.find_settings(given.to_dict() if given and has_own else stored, folder)
    files = folder.weights(configs.file_names(stored, settings, options.pop("variant", None)))
    metadata: dict[str, str] = {}
    tensors = map_tensors(files, metadata, folder.homes)
    configs.check_depth(stored, len(tensors))
    config = configs.without_settings(given or configs.read_config(source, hub, options))

    # What `quantize_` made had no settings at first.
    ours = FlyConfig.from_dict(settings) if not settings or is_ours(settings) else None
    own_names = ours is not None and ours.version > 1
    checkpoint = Checkpoint(config, tensors, own_names, options.get("key_mapping"))
    checkpoint.files, checkpoint.metadata = files, metadata
    checkpoint.unused += configs.unused_layers(stored, config)
    count = len(tensors)
    if ours is None:
        schemes.read_layers(settings, checkpoint)
    else:
        saved.read_layers(ours, checkpoint)
    if len(tensors) == count and not checkpoint.layers:
        checkpoint.complete()
        if any(key.endswith((".part0", "weight_scale", ".qweight")) for key in tensors):
            check_tensors(checkpoint)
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


def load(source: str, gguf_file: str | None, repack: bool, options: Options) -> Any:
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if (packing := options.pop("quantization_config", None)) is not None:
        if not is_ours(packing):
            raise ValueError(f"expected quantization_config to be a FlyConfig, but got {packing!r}")
        config = options.pop("config", None) or configs.read_config(source, hub, options)
        return model_class(config).from_pretrained(
            source,
            config=config,
            quantization_config=packing,
            **hub,
            **options | {"use_safetensors": True},
        )

    wants_report = options.pop("output_loading_info", False)
    if is_gguf := gguf_file or source.endswith(".gguf"):
        checkpoint = _read_gguf(source, gguf_file, hub, options)
    else:
        checkpoint = _read_safetensors(source, hub, options)
    options.pop("config", None)
    checkpoint.complete()
    check_tensors(checkpoint, options.get("ignore_mismatched_sizes", False))
    if repack:
        repack_all(checkpoint.layers)

    settings = FlyConfig.from_dict({})
    settings._checkpoint = checkpoint
    model, report = type(checkpoint.skeleton).from_pretrained(
        None,
        config=checkpoint.config,
        state_dict=checkpoint.tensors,
        quantization_config=settings,
        output_loading_info=True,
        **options,
    )
    refuse_missing(report["missing_keys"])
    model.config.name_or_path = model.name_or_path = source
    if model.can_generate() and not is_gguf and options.get("generation_config") is None:
        _read_generation_config(model, Folder(source, hub))
    return (model, report) if wants_report else model
