"""What cannot be done to a packed layer. Each of these would lose what it writes into the weight,
or keep a decoded weight for the backward pass."""

import dataclasses
import re
from typing import Any

from torch import nn

from fly_torch._integrations.disguises import holds_experts, packed_layers
from fly_torch._nn.packed import Packed

_METHODS = ("LORA", "ADALORA", "IA3")
_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")
_VARIANTS = ("use_dora", "alora_invocation_tokens")
_LEAVE_DENSE = "leave that layer dense, with `skip` when you pack the model"


def _unsupported(config: Any) -> str | None:
    if config.peft_type not in _METHODS:
        method = getattr(config.peft_type, "value", config.peft_type)
        return f"the method {method} (only LoRA, DoRA, AdaLoRA and IA3 do)"
    if (start := getattr(config, "init_lora_weights", True)) not in _INITIALISATIONS:
        return f"init_lora_weights={start!r} (only {', '.join(map(repr, _INITIALISATIONS))} do)"
    for field in dataclasses.fields(config):
        is_other = field.metadata.get("is_lora_variant") and field.name not in _VARIANTS
        if is_other and getattr(config, field.name):
            return field.name
    return None


def _is_targeted_parameter(config: Any, name: str) -> bool:
    # The halves of fused experts, and runs of them, may be layers of their own.
    fused = re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", whole := re.sub(r"\.\d+$", "", name))
    targets = tuple(f".{each}" for each in getattr(config, "target_parameters", None) or ())
    return any(f".{each}".endswith(targets) for each in (f"{name}.weight", whole, fused))


def check_module(config: Any, name: str, module: nn.Module, is_target: bool) -> None:
    """Of any module of the model, before an adapter is attached to the first."""
    if is_target and isinstance(module, nn.MultiheadAttention) and packed_layers(module):
        raise ValueError(f"PEFT cannot adapt {name}, whose out_proj is packed: {_LEAVE_DENSE}")
    layer = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]
    if not isinstance(layer, Packed):
        return
    is_parameter = _is_targeted_parameter(config, name)
    if holds_experts(layer) and (is_target or is_parameter):
        raise ValueError(
            f"PEFT cannot adapt the packed experts {name}: target only other layers, as "
            f'"all-linear" does, or {_LEAVE_DENSE}'
        )
    if is_parameter:
        raise ValueError(f"{name} is packed: name it in target_modules, not in target_parameters")
    if is_target and (setting := _unsupported(config)):
        raise ValueError(f"{name} is packed, and does not work with {setting}: {_LEAVE_DENSE}")


def check_tying(config: Any, model: Any) -> None:
    """PEFT tells tied layers by the parameter that they share."""
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    wants_tying = is_tied and getattr(config, "ensure_weight_tying", False)
    if wants_tying and packed_layers(model.get_input_embeddings()):
        raise ValueError(f"ensure_weight_tying does not work on a packed embedding: {_LEAVE_DENSE}")


def refuse_trainable_tokens(
    initialise: Any, self: Any, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    if packed_layers(base_layer):
        raise ValueError(
            "trainable tokens do not work on a packed layer: name it in modules_to_save, or "
            + _LEAVE_DENSE
        )
    initialise(self, base_layer, *args, **kwargs)
