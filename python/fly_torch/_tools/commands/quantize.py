"""`quantize`: the output is a folder that the other commands and `from_pretrained` open."""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import Any

from fly_torch._checkpoints.quantizer import FlyConfig
from fly_torch._integrations.disguises import packed_layers
from fly_torch._tools.commands.folders import staged
from fly_torch._tools.commands.sources import Source

# Saving a processor would need the libraries that it runs on.
_COPIED = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)


def _save_companions(source: Source, model: Any, folder: Path) -> None:
    for name in _COPIED:
        if not source.gguf_file and (path := source.folder.find(name)):
            shutil.copyfile(path, folder / name)
    if getattr(model, "main_input_name", None) in (None, "pixel_values"):
        return
    try:
        source.tokenizer(model).save_pretrained(folder)
    except ValueError as error:
        if source.other_tokenizer:
            raise
        warnings.warn(str(error), stacklevel=1)


def run(options: argparse.Namespace) -> None:
    source = Source(options)
    with staged(options.output) as folder:
        packing = FlyConfig(options.format, options.skip, options.embeddings, options.activations)
        model = source.packed_anew(packing)
        if not (count := len(packed_layers(model))):
            raise ValueError(f"no layer of {options.model} could be packed as {options.format}")
        _save_companions(source, model, folder)
        model.save_pretrained(folder)
        size = sum(each.stat().st_size for each in folder.glob("*.safetensors"))
    print(f"{options.output}: {count} layers as {options.format}, {size / 1e6:.1f} MB in all")
