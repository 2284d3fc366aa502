"""For the loaders that cannot pack layers as they arrive."""

from typing import Any

from torch import nn
from transformers.utils.logging import tqdm

from fly_torch._nn.quantizing import choose, pack


def pack_loaded(model: nn.Module, settings: Any) -> None:
    """By a `FlyConfig`, with a progress bar."""
    choice = choose(model, settings.format, settings.skip, settings.embeddings)
    choice.warn()
    for names in tqdm(choice.groups, desc="Packing", unit="layer"):
        pack(model, names, settings.format, settings.activations)
