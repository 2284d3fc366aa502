"""`from_pretrained`: a transformers model whose weights stay packed."""

import contextlib
import os
from pathlib import Path
from typing import Any

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    repack: bool = True,
    **options: Any,
) -> Any:
    """Loads a GPTQ, AWQ, compressed-tensors, bitsandbytes, Quark, gpt-oss or GGUF checkpoint, or a
    packed model that `save_pretrained` wrote. `repack` rearranges the layouts that are slow to
    read. The options are transformers' own."""
    try:
        from transformers import GenerationConfig
        from transformers.utils.hub import cached_file

        from fly_torch._checkpoints import gguf_models, safetensors_files
        from fly_torch._checkpoints.repacking import repack_all
        from fly_torch._integrations.transformers import FlyConfig
    except ModuleNotFoundError as error:
        raise ImportError(
            f"from_pretrained needs {error.name}: install fly-torch[models]"
        ) from error

    source = os.fspath(name_or_path)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if is_gguf := gguf_file or source.endswith(".gguf"):
        path = cached_file(source, gguf_file, **hub) if gguf_file else source
        checkpoint = gguf_models.read(Path(str(path)))
    else:
        checkpoint = safetensors_files.read(source, hub)

    if repack:
        repack_all(checkpoint.layers)
    state = checkpoint.tensors
    for name, layer in checkpoint.layers.items():
        state |= layer.state_dict(prefix=f"{name}.")
    model, report = type(checkpoint.skeleton).from_pretrained(
        None,
        config=checkpoint.config,
        state_dict=state,
        quantization_config=FlyConfig(checkpoint.layers),
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:
        raise ValueError(f"{source} lacks the tensors {', '.join(sorted(report['missing_keys']))}")
    checkpoint.finish(model)
    model.config.name_or_path = model.name_or_path = source
    if model.can_generate() and not is_gguf:
        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(source, **hub)
    return model
