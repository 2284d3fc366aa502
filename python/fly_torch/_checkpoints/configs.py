"""A checkpoint's config, and its quantiser's settings wherever that left them."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from fly_torch._checkpoints.safetensors_files import Folder

Settings = dict[str, Any]
_KEYS = ("quantization_config", "compression_config")
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}
# Models that share one layer's weights have more layers than tensors.
_SHARED_LAYERS = 256
_COUNT_OF_LAYERS = re.compile(r"(n|num|encoder|decoder)_(\w+_)?layers?|depth")
_CONFIG_ERRORS = (
    *(ArithmeticError, AttributeError, LookupError, StrictDataclassError, TypeError, ValueError),
)


def _levels(stored: Settings) -> Iterator[Settings]:
    yield stored
    for key, value in stored.items():
        if isinstance(value, dict) and key not in _KEYS:
            yield from _levels(value)


def _lacks_modelopts_kinds(settings: Settings) -> bool:
    """Otherwise its side file is not read: that may be stale."""
    is_mixed = settings.get("quant_algo", "MIXED_PRECISION") == "MIXED_PRECISION"
    is_told = not is_mixed or settings.keys() & {"quantized_layers", "quantization"}
    return str(settings.get("quant_method")).startswith("modelopt") and not is_told


def find_settings(stored: Settings, folder: Folder) -> Settings:
    """A side file stands in for the config's settings, or adds what they leave out."""
    found = (each[key] for each in _levels(stored) for key in _KEYS if each.get(key))
    settings: object = next(found, {})
    if not isinstance(settings, dict):
        raise ValueError(f"expected quantization_config to be an object, but got {settings!r}")
    if not settings:
        for name, method in _SIDE_FILES.items():
            if beside := folder.read_json(name):
                return ({"quant_method": method} if method else {}) | beside
    elif settings.get("quant_method") == "gptq":
        beside = folder.read_json("quantize_config.json") or {}
        # No shape tells the versions apart, and each loader believes another file.
        versions = [
            each.get("checkpoint_format") or each.get("format") for each in (settings, beside)
        ]
        if all(versions) and versions[0] != versions[1]:
            raise ValueError(
                f"config.json has the checkpoint_format {versions[0]!r}, and quantize_config.json "
                f"{versions[1]!r}: correct the one that is wrong"
            )
        return beside | settings
    elif _lacks_modelopts_kinds(settings):
        details = (folder.read_json("hf_quant_config.json") or {}).get("quantization")
        return details | settings if isinstance(details, dict) else settings
    return settings


def file_names(stored: Settings, settings: Settings, variant: str | None) -> list[str]:
    """What the weights may be called, the likeliest first."""
    explicit = str(stored.get("transformers_weights")).removesuffix(".index.json")
    if explicit.endswith(".safetensors"):
        return [explicit]
    bases = [settings.get("model_file_base_name"), f"model.{variant}" if variant else "model"]
    if settings.get("quant_method") == "gptq":
        bases.append(f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g")
    return [f"{each}.safetensors" for each in bases if each]


def check_depth(stored: Settings, tensors: int) -> None:
    """Even a model with no data takes time and memory for each layer."""
    for level in _levels(stored):
        for key, value in level.items():
            is_count = isinstance(value, int) and _COUNT_OF_LAYERS.fullmatch(key)
            if is_count and value > max(tensors, _SHARED_LAYERS):
                raise ValueError(
                    f"the config has {key} of {value}, but there are only {tensors} tensors"
                )


def unused_layers(stored: Settings, config: Any) -> list[str]:
    """Patterns for the layers that predict further tokens, and for any that the user cut off."""
    text = stored.get("text_config") or stored
    counts = [text.get(key) or 0 for key in ("num_hidden_layers", "num_nextn_predict_layers")]
    kept = getattr(config.get_text_config(), "num_hidden_layers", None)
    if not all(isinstance(each, int) for each in (kept, *counts)):
        return []
    return [rf"(^|\.)layers\.{each}\." for each in range(kept, sum(counts))]  # type: ignore[arg-type]


def without_settings(config: Any, only_file_name: str | None = None) -> Any:
    """A copy that names no quantiser, and no file or not this one."""
    config = copy.deepcopy(config)
    waiting = [config]
    while waiting:
        fields = vars(waiting.pop())
        for key in _KEYS:
            fields.pop(key, None)
        if only_file_name in (None, fields.get("transformers_weights")):
            fields.pop("transformers_weights", None)
        waiting += [each for each in fields.values() if isinstance(each, PreTrainedConfig)]
    return config


def read_stored(source: Any, hub: dict[str, Any]) -> Settings | None:
    """From a folder, a repository or a file."""
    if (path := Path(source)).is_file():
        return Folder(str(path.parent), {}).read_json(path.name)
    return Folder(os.fspath(source), hub).read_json("config.json")


def read_config(source: Any, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """Takes the options that set the config out of `options`."""
    if (stored := read_stored(source, hub)) is None:
        raise FileNotFoundError(f"{source} has no config.json")
    kept = {"config", "dtype", "quantization_config", "torch_dtype", "trust_remote_code"}
    given = {key: options.pop(key) for key in options.keys() - kept}
    # transformers reads a config only from a file, and only from plain UTF-8.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(stored))
        try:
            config, others = AutoConfig.from_pretrained(
                folder, return_unused_kwargs=True, trust_remote_code=False, **given
            )
        except _CONFIG_ERRORS as error:
            reason = str(error).replace(folder, os.fspath(source))
            raise ValueError(
                f"transformers cannot read the config of {source}: {reason}"
            ) from error
    options |= {key: others[key] for key in given.keys() & others.keys()}
    return config
