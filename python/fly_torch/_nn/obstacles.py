"""Why a weight has to stay dense."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fly_torch._nn.experts import pieces_of
from fly_torch._nn.heirs import WEIGHT_MAKERS, can_follow, settled
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.slots import Slot
from fly_torch._nn.stand_in import StandIn
from fly_torch._ops.checks import CHECKS

# A packed layer's own attributes.
_TAKEN = ("format", "order", "parts", "packing", "_shape", "_dtype", "_count")


class _NeverDecoded(StandIn):
    __slots__ = ()

    def _decoded(self) -> Tensor:
        raise TypeError("the weight itself is needed")


def _empty_copy(module: nn.Module) -> Any:
    """It has no data and no hooks, so that a call of it changes nothing else."""
    module = settled(module)
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, list | dict | set):
            value = type(value)() if "_hooks" in name else copy.copy(value)
        vars(twin)[name] = value
    vars(twin).pop("forward", None)
    tables: list[dict[str, Any]] = [twin._parameters, twin._buffers, vars(twin)]
    for held in tables:
        held.update({key: it.to("meta") for key, it in held.items() if isinstance(it, Tensor)})
    twin._modules.update({name: _empty_copy(child) for name, child in module.named_children()})
    return twin


def _only_multiplies(
    module: nn.Module, slot: Slot, layer: PackedLinear, dtype: torch.dtype
) -> bool:
    """Tries a subclass's `forward` with a weight that can do no more than a packed one."""
    is_linear = slot.kind == "linear"
    x = torch.empty(2, slot.shape[1], dtype=dtype if is_linear else torch.int64, device="meta")
    try:
        with torch.no_grad():
            for is_training in (False, True):
                twin = _empty_copy(module).train(is_training)
                twin._parameters["weight"] = _NeverDecoded(layer, dtype)
                type(twin).forward(twin, x)
    # It is the user's code, on an input that it may not expect.
    except Exception:
        return False
    return True


def _names_weight(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return code is not None and "weight" in code.co_names


def rewritten_layers(model: nn.Module) -> set[nn.Module]:
    """RWKV divides these weights in place whenever it stops training."""
    owners: Any = (each for each in model.modules() if hasattr(type(each), "_rescale_layers"))
    return {
        layer
        for owner in owners
        if owner.config.rescale_every > 0
        for block in owner.blocks[owner.config.rescale_every :]
        for layer in (*block.attention.output.modules(), *block.feed_forward.value.modules())
    }


def obstacle(module: nn.Module, slot: Slot, weight: Tensor, format: str) -> str | None:
    """`weight` lies as the slot's shape says."""
    if is_traceable_wrapper_subclass(weight):
        return f"it is a {type(weight).__name__}"
    try:
        piece, *_ = pieces_of(weight.to("meta"), format).values()
        parts = CHECKS["quantize"](piece, format)
    except RuntimeError as error:
        return str(error).removeprefix("fly::quantize: ")
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "it is offloaded"
    if not can_follow(module):
        return "its `forward` was replaced"
    hooks = module._forward_pre_hooks.values()
    if any(_names_weight(each) for each in hooks if not isinstance(each, WEIGHT_MAKERS)):
        return "a hook may change it before each call"
    kind = type_before_parametrizations(module)
    base = nn.Embedding if slot.kind == "embedding" else nn.Linear
    if issubclass(kind, base) and kind.forward is not base.forward:
        if taken := [name for name in _TAKEN if hasattr(module, name)]:
            return f"{kind.__name__} has its own `{taken[0]}`"
        layer = PackedLinear(parts, format, None, slot.shape)
        if not _only_multiplies(module, slot, layer, weight.dtype):
            return f"{kind.__name__} may do more with it than a packed layer can"
    return None
