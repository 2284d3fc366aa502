"""Buffers of a fixed size behind a dynamic cache, which stays valid: it holds views of them."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fly_torch._frontend.blocks import let_vary
from fly_torch._integrations.packed_cache import PLAIN_LAYERS, PackedLayer, update_packed

# Attention reads the unused places too, and a GPU records a new graph whenever they run out.
GROWTH = 256


def holder_of(layer: Any) -> Any:
    """The layer whose `keys` each write replaces."""
    return layer.stores[0] if isinstance(layer, PackedLayer) else layer


def can_take_back(cache: Any) -> bool:
    layers = getattr(cache, "layers", [None])
    return all(type(holder_of(each)) is cache_utils.DynamicLayer for each in layers)


def may_fill_up(cache: Any, tokens: int) -> bool:
    limits = (each.limit for each in cache.layers if isinstance(each, PackedLayer))
    return any(each is not None and cache.get_seq_length() + tokens > each for each in limits)


def obstacle_in(cache: Any) -> str | None:
    if cache.offloading:
        return "its cache is offloaded"
    for layer in map(holder_of, cache.layers):
        if type(layer) not in PLAIN_LAYERS:
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache records the past for an assistant"
        if not layer.is_initialized or layer.keys.ndim != 4 or layer.values.ndim != 4:
            return "a layer of its cache holds no keys and values"
        if (layer.get_seq_length(), layer.keys.device) != (
            cache.get_seq_length(),
            cache.layers[0].device,
        ):
            return "the layers of its cache differ in length or device"
    return None if cache.layers else "it leaves its cache empty"


class Slot(cache_utils.StaticLayer):
    """One layer's buffers. A compiled block takes it for the whole cache, so that its graph does
    not depend on the layer's number."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, capacity: int, position: Tensor) -> None:
        super().__init__(capacity)
        # An unused place must hold a number, and a format may decode zeros to NaN.
        self.keys, self.values = (
            each[:, :, -1:].repeat(1, 1, capacity, 1) for each in (layer.keys, layer.values)
        )
        for each in (self.keys, self.values):
            let_vary(each, 0, 2)
        self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True
        self.cumulative_length = position
        self._lent: tuple[Any, Any] = None, None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        position = self.cumulative_length.view(1)
        self.keys.index_copy_(2, position, key_states)
        self.values.index_copy_(2, position, value_states)
        return self.keys, self.values

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self.cumulative_length

    def take_from(self, layer: Any, length: int) -> None:
        """Copies a layer that has changed since `lend_to`, as in a beam search."""
        held = layer.keys, layer.values
        for buffer, states, lent in zip((self.keys, self.values), held, self._lent, strict=True):
            if states is not lent:
                buffer[:, :, length - states.shape[2] : length] = states

    def lend_to(self, layer: Any, length: int) -> None:
        start = 0
        if layer.is_sliding:
            layer.cumulative_length = length
            start = max(length - layer.sliding_window + 1, 0)
        layer.keys = self.keys.narrow(2, start, length - start)
        layer.values = self.values.narrow(2, start, length - start)
        self._lent = layer.keys, layer.values


class PackedSlot(cache_utils.StaticLayer):
    """A slot for each part of a `PackedLayer`."""

    def __init__(self, layer: PackedLayer, capacity: int, position: Tensor) -> None:
        super().__init__(capacity)
        self._slots = [Slot(each, capacity, position) for each in layer.stores]
        self._format = layer.format
        self.dtype, self.device, self.is_initialized = layer.dtype, layer.device, True
        self.cumulative_length = position

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return update_packed(self._slots, self._format, key_states, value_states)

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self.cumulative_length

    def take_from(self, layer: PackedLayer, length: int) -> None:
        layer.check_room(1)
        for slot, store in zip(self._slots, layer.stores, strict=True):
            slot.take_from(store, length)

    def lend_to(self, layer: PackedLayer, length: int) -> None:
        for slot, store in zip(self._slots, layer.stores, strict=True):
            slot.lend_to(store, length)


class FixedCache:
    def __init__(self, cache: Any) -> None:
        self.capacity = (cache.get_seq_length() // GROWTH + 1) * GROWTH
        self._position = torch.zeros((), dtype=torch.int64, device=cache.layers[0].device)
        kinds = [PackedSlot if isinstance(each, PackedLayer) else Slot for each in cache.layers]
        self.slots: list[Any] = [
            kind(each, self.capacity, self._position)
            for kind, each in zip(kinds, cache.layers, strict=True)
        ]
        # What the model sees. Some keep attributes of their own on a cache.
        self.static = copy.copy(cache)
        self.static.__class__ = cache_utils.StaticCache
        self.static.layers = self.slots

    def take_from(self, cache: Any, length: int) -> None:
        self._position.fill_(length)
        for slot, layer in zip(self.slots, cache.layers, strict=True):
            slot.take_from(layer, length)

    def lend_to(self, cache: Any, length: int) -> None:
        for slot, layer in zip(self.slots, cache.layers, strict=True):
            slot.lend_to(layer, length)
