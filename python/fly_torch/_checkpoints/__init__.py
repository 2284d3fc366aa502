"""`from_pretrained`: a transformers model whose weights stay packed."""

import os
from typing import Any

from fly_torch._nn.activations import CHECKPOINT, asked_for


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    repack: bool = True,
    activations: str | None = None,
    **options: Any,
) -> Any:
    """Loads a quantised checkpoint in safetensors or GGUF, or a packed model that `save_pretrained`
    wrote. `repack` rearranges the layouts that are slow to read. `activations` is as for
    `quantize_`, or "checkpoint" for the checkpoint's own scheme. The options are transformers'."""
    asked_for(activations, CHECKPOINT)
    try:
        from fly_torch._checkpoints.pretrained import load
    except ModuleNotFoundError as error:
        raise ImportError(
            f"from_pretrained needs {error.name}: install fly-torch[models]"
        ) from error
    return load(os.fspath(name_or_path), gguf_file, repack, activations, options)
