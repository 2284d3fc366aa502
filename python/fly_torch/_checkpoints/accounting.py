"""Every tensor of a checkpoint has its place and fits it, before any memory is spent."""

import re

from fly_torch._checkpoints.errors import some
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.format import describe


def check_tensors(stored: Layers, ignore_mismatched_sizes: bool = False) -> None:
    names, replaced = stored.names, stored.replaced_keys()
    sources: dict[str, str] = {}
    strangers = []
    for key, tensor in stored.tensors.items():
        if not (route := names.route(key)):
            strangers.append(key)
            continue
        if route.key in replaced:
            raise ValueError(f"{key} is stored packed too: remove the copy that is stale")
        wanted = names.state[route.key]
        is_float = tensor.is_floating_point() and tensor.element_size() > 1
        if wanted.is_floating_point() and not is_float:
            raise ValueError(
                f"expected {key} to be floats of 16 bits or more, but got {describe(tensor)}: "
                "its scales are missing, or belong to a scheme that is not supported"
            )
        if route.converter is None:
            if (first := sources.setdefault(route.key, key)) != key:
                raise ValueError(f"{first} and {key} are both {route.key}: remove what is stale")
            if tensor.shape != wanted.shape and not ignore_mismatched_sizes:
                raise ValueError(
                    f"the config gives {key} the shape {list(wanted.shape)}, but it is "
                    f"{describe(tensor)}"
                )
    if strangers:
        raise ValueError(
            f"the tensor {some(strangers)} belongs to a scheme that is not supported, or to "
            f"another model than this {type(stored.skeleton).__name__}: remove it only if it "
            "changes no result"
        )
    check_weights_present(stored)


def check_weights_present(stored: Layers) -> None:
    model, filled = stored.skeleton, stored.dense_keys() | stored.replaced_keys()
    tied = getattr(model, "all_tied_weights_keys", {})
    for pair in tied.items():
        if filled.intersection(pair):
            filled.update(pair)
    # The small ones are left to transformers, which knows every excuse.
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    refuse_missing(
        [
            slot.weight
            for slot in stored.places.slots.values()
            if slot.weight not in filled
            and slot.weight not in tied
            and slot.weight in stored.names.state
            and not any(re.search(each, slot.weight) for each in optional)
        ]
    )


def find_quantised(stored: Layers) -> str | None:
    """A tensor that no dense layer has."""
    for key, tensor in stored.tensors.items():
        layer, _, ending = key.rpartition(".")
        if stored.names.route(key):
            is_narrow = tensor.element_size() < 2 or not tensor.is_floating_point()
            if is_narrow and (place := stored.places.find(key)) and place.names:
                return key
        elif ending != "bias" and (place := stored.places.find(layer)) and place.names:
            return key
    return None


def refuse_missing(keys: list[str]) -> None:
    if keys:
        raise ValueError(f"the checkpoint lacks the tensors {some(keys)}")
