"""A checkpoint as its reader found it. Its tensors are mapped from their files, not read."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fly_torch._formats import find_format
from fly_torch._nn.layers import PackedEmbedding, PackedLinear, weight_of_linear
from fly_torch._nn.packed import Packed


def model_class(config: Any) -> Any:
    for name in config.architectures or []:
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"transformers has no model for {config.architectures or config.model_type}"
        )
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


@dataclass
class Checkpoint:
    config: Any
    # All but the packed layers' own.
    tensors: dict[str, Tensor]
    layers: dict[str, Packed] = field(default_factory=dict)
    finish: Callable[[Any], None] = lambda _model: None

    def __post_init__(self) -> None:
        with torch.device("meta"):
            self.skeleton = model_class(self.config)(copy.deepcopy(self.config))
        self._modules = dict(self.skeleton.named_modules())

    def find(self, stored_name: str) -> tuple[str, Sequence[int]]:
        """A layer's name in the model, and the shape of its weight."""
        modules, prefix = self._modules, f"{self.skeleton.base_model_prefix}."
        for name in (stored_name, prefix + stored_name, stored_name.removeprefix(prefix)):
            parent, _, child = name.rpartition(".")
            if type(modules.get(parent)).__name__ == "GptOssExperts":
                return name, getattr(modules[parent], child).mT.shape
            if type(module := modules.get(name)) is nn.Embedding:
                return name, module.weight.shape
            if module is not None and (weight := weight_of_linear(module)) is not None:
                return name, weight.shape
        raise ValueError(
            f"{stored_name} is packed, but is no linear layer of {type(self.skeleton).__name__}"
        )

    def add(
        self, stored_name: str, format: str, parts: Sequence[Tensor], order: Tensor | None = None
    ) -> None:
        name, shape = self.find(stored_name)
        module = self._modules.get(name)
        bias = self.tensors.pop(f"{stored_name}.bias", None)
        if module is None or getattr(module, "bias", None) is not None:
            if bias is None:
                raise ValueError(f"the bias of {stored_name} is missing")
        # Some writers give every layer a bias, of zeros.
        elif bias is not None and not bias.any():
            bias = None
        try:
            if not isinstance(module, nn.Embedding):
                self.layers[name] = PackedLinear(parts, format, bias, shape, order)
            elif find_format(format).by_rows:
                self.layers[name] = PackedEmbedding(parts, format, shape)
            else:
                raise ValueError(f"an embedding in {format} is not supported")
        except ValueError as error:
            raise ValueError(f"{stored_name}: {error}") from None
