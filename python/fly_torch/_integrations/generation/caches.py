"""Buffers of a fixed size behind a dynamic cache, which stays valid: it holds views of them."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fly_torch._frontend.blocks import let_vary

# Attention reads the unused places too, and a GPU records a new graph whenever they run out.
GROWTH = 256


def obstacle_in(cache: Any) -> str | None:
    if cache.offloading:
        return "its cache is offloaded"
    for layer in cache.layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache records the past for an assistant"
        if not layer.is_initialized or layer.keys.ndim != 4 or layer.values.ndim != 4:
            return "a layer of its cache holds no keys and values"
        if (layer.get_seq_length(), layer.keys.device) != (
            cache.get_seq_length(),
            cache.layers[0].keys.device,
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
        self.keys, self.values = (
            each.new_zeros(*each.shape[:2], capacity, each.shape[3])
            for each in (layer.keys, layer.values)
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


class FixedCache:
    def __init__(self, cache: Any) -> None:
        self.capacity = (cache.get_seq_length() // GROWTH + 1) * GROWTH
        self._position = torch.zeros((), dtype=torch.int64, device=cache.layers[0].keys.device)
        self.slots = [Slot(each, self.capacity, self._position) for each in cache.layers]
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
