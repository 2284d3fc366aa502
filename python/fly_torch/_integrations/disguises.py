"""Lets packed layers pass for dense ones, while a library looks a model over by `isinstance`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import Packed


class _Disguise:
    """A disguised class has this as its first base, and the layer's own class as its second."""


@functools.cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device)


def blank_weight(layer: Packed) -> Tensor:
    """It has the weight's shape, dtype and device, and costs no decode."""
    return _nan(layer._dtype, layer._device).expand(layer._shape)


class _Weightless(_Disguise):
    @property
    def weight(self: Any) -> Tensor:
        return blank_weight(self)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        state[f"{prefix}weight"] = self.weight


@functools.cache
def _disguised_class(own: type, disguise: type) -> type:
    dense = nn.Linear if issubclass(own, PackedLinear) else nn.Embedding
    return type(own.__name__, (disguise, own) + (dense,) * (not issubclass(own, dense)), {})


def packed_layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Packed)}


def holds_experts(layer: Packed) -> bool:
    return len(layer._shape) > 2


def reveal(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, _Disguise):
            layer.__class__ = type(layer).__bases__[1]


@contextlib.contextmanager
def disguised(model: nn.Module, with_values: bool = False) -> Iterator[None]:
    for layer in packed_layers(model).values():
        if not holds_experts(layer) and not isinstance(layer, _Disguise):
            disguise = _Disguise if with_values else _Weightless
            layer.__class__ = _disguised_class(type(layer), disguise)  # type: ignore[arg-type]
    try:
        yield
    finally:
        reveal(model)
