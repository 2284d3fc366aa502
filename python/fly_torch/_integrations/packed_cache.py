"""`PackedCache`: keys and values in a packed format."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, cache_utils

from fly_torch import _formats

ops = torch.ops.fly
PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def update_packed(
    stores: Sequence[Any], format: str, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Each store takes one part of the keys and of the values, and gives all that it holds."""
    new = [ops._quantize_rows(each, format) for each in (keys, values)]
    held = [store.update(*parts) for store, *parts in zip(stores, *new, strict=True)]
    return (
        ops._dequantize_rows([each[0] for each in held], format, keys.dtype, keys.shape[-1]),
        ops._dequantize_rows([each[1] for each in held], format, values.dtype, values.shape[-1]),
    )


def _on_each_store(name: str) -> Any:
    def method(self: "PackedLayer", *args: Any, **kwargs: Any) -> None:
        for store in self.stores:
            getattr(store, name)(*args, **kwargs)

    return method


class PackedLayer(cache_utils.CacheLayerMixin):
    """One of transformers' own layers holds each part, as if that were keys and values."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, plain: Any, format: str, max_cache_len: int | None) -> None:
        super().__init__()
        self.stores, self.format, self.limit = [plain], format, max_cache_len
        self.is_sliding = plain.is_sliding

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        count = len(ops._quantize_rows(key_states.to("meta"), self.format))
        self.stores += [copy.copy(self.stores[0]) for _ in range(count - len(self.stores))]
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def check_room(self, tokens: int) -> None:
        if self.limit is not None and self.get_seq_length() + tokens > self.limit:
            raise ValueError(
                f"a PackedCache with max_cache_len={self.limit} holds {self.get_seq_length()} "
                f"tokens, and cannot take {tokens} more"
            )

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise RuntimeError("no gradient flows through a PackedCache: use torch.no_grad()")
        self.check_room(key_states.shape[-2])
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return update_packed(self.stores, self.format, key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> Any:
        return self.stores[0].get_mask_sizes(query_length)

    def get_seq_length(self) -> Any:
        return self.stores[0].get_seq_length()

    def get_max_length(self) -> Any:
        return self.stores[0].get_max_length() if self.limit is None else self.limit

    def activate_past_recording(self, **kwargs: Any) -> None:
        for store in self.stores if self.is_sliding else ():
            store.activate_past_recording(**kwargs)

    @property
    def record_past(self) -> bool:
        return getattr(self.stores[0], "record_past", False)

    @record_past.setter
    def record_past(self, value: bool) -> None:
        for store in self.stores:
            store.record_past = value

    reset = _on_each_store("reset")
    crop = _on_each_store("crop")
    reorder_cache = _on_each_store("reorder_cache")
    batch_repeat_interleave = _on_each_store("batch_repeat_interleave")
    batch_select_indices = _on_each_store("batch_select_indices")


class PackedCache(Cache):
    """A transformers cache that holds each head of each token in `format`, by itself.

    It grows as tokens come, and refuses more than `max_cache_len`. Layers that hold anything but
    keys and values stay as they are.
    """

    def __init__(
        self, config: PreTrainedConfig, format: str, max_cache_len: int | None = None
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"expected a model's config, but got a {type(config).__name__}")
        if config.is_encoder_decoder:
            raise ValueError("expected the config of a model with no encoder")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"expected a positive max_cache_len, but got {max_cache_len!r}")
        _formats.encoder_of(format)
        layers = DynamicCache(config=config).layers
        super().__init__(
            layers=[
                PackedLayer(each, format, max_cache_len) if type(each) in PLAIN_LAYERS else each
                for each in layers
            ]
        )
