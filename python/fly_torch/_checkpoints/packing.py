"""Packs a dense checkpoint's weights one by one, as transformers loads them."""

from typing import Any

import torch
from torch import Tensor

from fly_torch._checkpoints import pages
from fly_torch._checkpoints.accounting import find_quantised
from fly_torch._checkpoints.loading import Loading
from fly_torch._checkpoints.safetensors_files import same_bits
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats import find_format
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.quantizing import choose


class Packing(Loading):
    def __init__(self, model: Any, stored: Layers, settings: Any) -> None:
        # transformers skips a method that it does not know, and would drop its scales.
        if key := find_quantised(stored):
            raise ValueError(
                f"{key} belongs to a layer that is quantised already: load this checkpoint with "
                "fly_torch.from_pretrained, and with no quantization_config"
            )
        stored.tensors.clear()
        stored.asked = settings.activations
        choice = choose(model, settings.format, settings.skip, settings.embeddings)
        choice.warn()
        super().__init__(model, stored)
        self._format = settings.format
        self._groups = {stored.slot(name).weight: each for each in choice.groups for name in each}
        self._names = {stored.slot(name).weight: name for each in choice.groups for name in each}
        sizes: dict[tuple[int, ...], int] = {}
        for key, name in self._names.items():
            if (shape := stored.slot(name).shape) not in sizes:
                parts = torch.ops.fly.quantize(torch.empty(shape[-2:], device="meta"), self._format)
                sizes[shape] = sum(part.nbytes for part in parts) * (*shape[:-2], 1)[0]
            self.sizes[key] = sizes[shape]

    def takes(self, key: str) -> bool:
        return key in self._names

    def conversions(self, transforms: list[Any]) -> list[Any]:
        return transforms

    def convert(self, tensors: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """transformers' operation for quantising. It gives back what stays dense."""
        rest = {}
        for key, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            if self.takes(key) and weight.shape == self.model.get_parameter(key).shape:
                self._pack(key, weight)
                missing_keys -= {self.stored.slot(name).weight for name in self._groups[key]}
            else:
                # transformers checks the shape only of a weight that we do not take.
                self._names.pop(key, None)
                rest[key] = weight
        return rest

    def _pack(self, key: str, weight: Tensor) -> None:
        stored, name, group = self.stored, self._names[key], self._groups[key]
        rows = weight.mT if stored.slot(name).transposed else weight
        is_split = rows.ndim == 3 and not find_format(self._format).stacks
        pieces = {f".{at}": each for at, each in enumerate(rows)} if is_split else {"": rows}
        for ending, piece in pieces.items():
            parts = torch.ops.fly.quantize(piece.contiguous(), self._format)
            source = stored.ties.get(name + ending)
            # Weights that are stored twice stay tied only if they are equal, as in transformers.
            if source and all(map(same_bits, parts, stored.layers[source].parts)):
                continue
            stored.layers[name + ending] = PackedLinear(parts, self._format, None, piece.shape)
            if not stored.ties.pop(name + ending, None):
                stored.ties |= {each + ending: name + ending for each in group if each != name}
        pages.release([weight], stored.files)
