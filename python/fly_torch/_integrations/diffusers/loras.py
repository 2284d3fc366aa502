"""Flux's `load_lora_weights` looks up the shapes of the base's weights in its state dict."""

from typing import Any

from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin

from fly_torch._integrations.disguises import disguised
from fly_torch._integrations.wrapping import wrap_method


def _expand(expand: Any, kind: Any, transformer: Any, *args: Any, **kwargs: Any) -> Any:
    with disguised(transformer):
        return expand(kind, transformer, *args, **kwargs)


wrap_method(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict", _expand)
