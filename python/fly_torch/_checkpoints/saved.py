"""Reads the layers of a model that we saved."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fly_torch._checkpoints.stored import Layers
from fly_torch._nn.activations import Activations, scale_names
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import RECORD, read_record
from fly_torch._nn.slots import find_slot

_MARKS = (f".{RECORD}", ".part0")


def has_layers(keys: Iterable[str]) -> bool:
    return any(key.endswith(_MARKS) for key in keys)


def _name_of(source: str, stored: Layers) -> str | None:
    names = (each.rpartition(".")[0] for each in stored.names.spellings(f"{source}.{RECORD}"))
    return next((each for each in names if find_slot(stored.skeleton, each)), None)


def _find(key: str, stored: Layers) -> Tensor:
    if key not in stored.tensors:
        raise ValueError(f"the tensor {key} is missing")
    return stored.tensors[key]


def _take(key: str, stored: Layers) -> Tensor:
    tensor = _find(key, stored)
    stored.taken.append(key)
    del stored.tensors[key]
    return tensor


def _read_activations(source: str, stored: Layers) -> Activations | None:
    """A tied layer has a record of its own only if it, or the one that is stored, has any."""
    if (record := f"{source}.{RECORD}") not in stored.tensors:
        return None
    if (mode := read_record(_take(record, stored), record).activations) is None:
        return None
    return Activations(mode, tuple(_take(f"{source}.{each}", stored) for each in scale_names(mode)))


def _read_layer(source: str, name: str, stored: Layers) -> PackedLinear:
    slot, record = stored.slot(name), f"{source}.{RECORD}"
    format, shape, count, has_order, _ = read_record(_find(record, stored), record)
    if tuple(shape) != slot.shape:
        raise ValueError(f"the config gives {source} the shape {list(slot.shape)}, not {shape}")
    parts = [_take(f"{source}.part{position}", stored) for position in range(count)]
    order = _take(f"{source}.order", stored) if has_order else None
    # A bias that the dense layer has a place for is loaded as that layer's.
    is_own = f"{source}.bias" in stored.tensors and (slot.kind == "experts" or not slot.bias)
    bias = _take(f"{source}.bias", stored) if is_own else None
    activations = _read_activations(source, stored)
    try:
        return PackedLinear(parts, format, bias, shape, order)._quantizing(activations)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def read_layers(settings: Any, stored: Layers) -> None:
    """It leaves the layers that the model has no place for, as a base model has none for a head."""
    marked = [key.rpartition(".")[0] for key in stored.tensors if key.endswith(_MARKS)]
    for source in dict.fromkeys(marked):
        if source in settings.tied and f"{source}.part0" not in stored.tensors:
            continue
        sharers = [each for each, first in settings.tied.items() if first == source]
        if names := [name for each in (source, *sharers) if (name := _name_of(each, stored))]:
            if names[0] in stored.layers:
                raise ValueError(f"{source} is stored twice: remove the copy that is stale")
            stored.layers[names[0]] = _read_layer(source, names[0], stored)
            stored.ties |= dict.fromkeys(names[1:], names[0])
            for each in sharers:
                if name := _name_of(each, stored):
                    stored.tied_activations[name] = _read_activations(each, stored)
    for source in settings.divided:
        stored.divide_output(source, _take(f"{source}.scales", stored))
