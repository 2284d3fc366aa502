"""PEFT drops the tensors of a saved adapter that the model has no key for."""

from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from fly_torch._integrations.disguises import holds_experts, packed_layers
from fly_torch._integrations.wrapping import wrap_method


def _make_room(remap: Any, kind: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """An adapter may bring whole weights, such as an embedding's. Their layers become dense."""
    state = remap(kind, model, *args, **kwargs)
    layers = {_bare(name): each for name, each in packed_layers(model).items()}
    holders = {
        name.rpartition("experts.")[0] + "experts."
        for name, each in layers.items()
        if holds_experts(each)
    }
    for key in map(_bare, state):
        if "".join(key.partition("experts.")[:2]) in holders:
            raise ValueError(
                f"the adapter has {key}, but those experts are packed: leave them dense, with "
                "`skip` when you pack the model"
            )
    for key in map(_bare, state):
        if key.endswith(".weight") and (layer := layers.get(key.removesuffix(".weight"))):
            layer.unpack_()
            layer.weight.requires_grad_(False)
    return state


def _bare(name: str) -> str:
    return name.removeprefix("base_model.model.")


def install() -> None:
    wrap_method(BaseTuner, "_remap_adapter_state_dict_for_load", _make_room)
