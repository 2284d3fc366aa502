"""`from_pretrained`: a transformers model whose weights stay packed."""

import os
from typing import Any


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    repack: bool = True,
    **options: Any,
) -> Any:
    """Loads a quantised checkpoint in safetensors or GGUF, or a packed model that `save_pretrained`
    wrote. `repack` rearranges the layouts that are slow to read. The options are transformers'
    own."""
    try:
        from fly_torch._checkpoints.pretrained import load
    except ModuleNotFoundError as error:
        raise ImportError(
            f"from_pretrained needs {error.name}: install fly-torch[models]"
        ) from error
    return load(os.fspath(name_or_path), gguf_file, repack, options)
