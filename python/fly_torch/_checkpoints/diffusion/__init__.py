"""diffusers' models. This module tells them from others, and does not need diffusers."""

from pathlib import Path
from typing import Any

from fly_torch._checkpoints.gguf_files import GgufFile
from fly_torch._checkpoints.gguf_models.architectures import ARCHITECTURES
from fly_torch._checkpoints.safetensors_files import Folder

# How llama.cpp names the tensors of a language model, a text encoder and a vision tower.
_LLAMA_CPP_NAMES = ("blk.", "token_embd.", "enc.blk.", "v.blk.")


def is_diffusion(folder: Folder, file: GgufFile | None = None) -> bool:
    if file is not None:
        return (
            bool(file.tensors)
            and str(file.keys.get("general.architecture")) not in ARCHITECTURES
            and not any(name.startswith(_LLAMA_CPP_NAMES) for name in file.tensors)
        )
    if (path := Path(folder.source)).is_file():
        return path.suffix == ".safetensors"
    config = folder.read_json("config.json") or folder.read_json("model_index.json") or {}
    return "_class_name" in config and "model_type" not in config


def load(folder: Folder, file: GgufFile | None, repack: bool, options: dict[str, Any]) -> Any:
    try:
        from fly_torch._checkpoints.diffusion.sources import load_file, load_folder
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{folder.source} is no transformers model, and a diffusion model needs {error.name}: "
            "install fly-torch[models]"
        ) from error
    if file is None and not Path(folder.source).is_file():
        return load_folder(folder, repack, options)
    return load_file(folder, file, repack, options)
