"""The weights of a model that a packed layer can stand for, and how one takes their place."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from fly_torch._nn.experts import EvenExperts, Experts
from fly_torch._nn.heirs import heir_of, settled
from fly_torch._nn.layers import CONV1D, PackedEmbedding, PackedLinear
from fly_torch._nn.packed import Packed
from fly_torch._nn.subclasses import new_mixed

_PROJECTION = re.compile(r"(?:(.*)\.)?((?:gate_up|gate|up|down)_proj)(?:\.(\d+))?")
_HALVES = ("gate_proj", "up_proj")
# What a subclass may define and still be nothing but its base, once it has been made.
_IDLE = ("reset_parameters", "extra_repr", "weight", "bias")


class Slot(NamedTuple):
    kind: Literal["linear", "embedding", "experts"]
    # With the inputs last, whichever way the dense weight lies.
    shape: tuple[int, ...]
    # The keys in the dense model's state dict.
    weight: str
    bias: str | None
    transposed: bool = False


def joined(*names: str | None) -> str:
    return ".".join(filter(None, names))


def _module_at(model: nn.Module, name: str | None) -> Any:
    module: Any = model
    for each in name.split(".") if name else ():
        module = None if module is None else module._modules.get(each)
    return module


def _experts_class(module: nn.Module | None) -> type[Experts] | None:
    kind = type(module)
    if isinstance(module, Experts):
        return kind  # type: ignore[return-value]
    # transformers' decorator promises that the weights, the flags and the gate tell the function.
    if (
        getattr(getattr(kind, "forward", None), "__globals__", {}).get("__name__")
        == "transformers.integrations.moe"
    ):
        return Experts
    is_llama4 = kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")
    return EvenExperts if is_llama4 else None


def _layer_slot(module: Any, name: str) -> Slot | None:
    kind, is_conv = type(module), (type(module).__module__, type(module).__name__) == CONV1D
    if isinstance(module, Packed):
        shape, is_conv = tuple(module._shape), module._transposed
    elif is_conv or issubclass(kind, nn.Linear | nn.Embedding):
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight):
            return None
        shape = tuple(weight.shape[:: -1 if is_conv else 1])
    else:
        return None
    if len(shape) != 2:
        return None
    if isinstance(module, nn.Embedding | PackedEmbedding):
        # A limit on the norm rewrites the weight at each call.
        return None if module.max_norm else Slot("embedding", shape, joined(name, "weight"), None)
    bias = None if getattr(module, "bias", None) is None else joined(name, "bias")
    return Slot("linear", shape, joined(name, "weight"), bias, is_conv)


def _dense_projections(module: Any) -> dict[str, tuple[tuple[int, ...], bool]]:
    """The shape of each, and whether it has a bias."""
    if "_projections" in vars(module):
        return dict(module._projections)
    transposed = _is_transposed(module)
    return {
        name: (
            tuple((weight.mT if transposed else weight).shape),
            module._parameters.get(f"{name}_bias") is not None,
        )
        for name, weight in module._parameters.items()
        if _PROJECTION.fullmatch(name) and weight is not None and weight.ndim == 3
    }


def _is_transposed(module: nn.Module) -> bool:
    return bool(getattr(module, "is_transposed", _experts_class(module) is EvenExperts))


def _experts_slot(
    module: nn.Module, path: str | None, name: str, expert: str | None
) -> Slot | None:
    projections = _dense_projections(module)
    is_half = name in _HALVES and "gate_up_proj" in projections
    whole = "gate_up_proj" if is_half else name
    if whole not in projections:
        return None
    (experts, n, k), has_bias = projections[whole]
    if expert and int(expert) >= experts:
        return None
    shape = (experts, n // 2 if is_half else n, k)[bool(expert) :]
    bias = joined(path, f"{whole}_bias") if has_bias else None
    return Slot("experts", shape, joined(path, whole), bias, _is_transposed(module))


def find_slot(model: nn.Module, name: str) -> Slot | None:
    """`name` is a module's, or a projection's of experts. For those, `gate_proj` and `up_proj` are
    the halves of `gate_up_proj`, and a number after it is one expert."""
    match = _PROJECTION.fullmatch(name)
    if match and match[1] and _experts_class(_module_at(model, match[1])):
        return _experts_slot(_module_at(model, match[1]), *match.groups())
    return _layer_slot(_module_at(model, name), name) if name else None


def slots(model: nn.Module) -> dict[str, Slot]:
    """A module that has several names is there under each. The model itself is never a layer."""
    names = []
    for path, module in model.named_modules(remove_duplicate=False):
        names += (
            [joined(path, each) for each in _dense_projections(module)]
            if _experts_class(module)
            else [path]
        )
    found = {name: find_slot(model, name) for name in names}
    return {name: slot for name, slot in found.items() if slot and _is_whole(name, slot)}


def _is_whole(name: str, slot: Slot) -> bool:
    return slot.kind != "experts" or name == slot.weight


def _tying_models(model: nn.Module, name: str) -> Iterator[tuple[Any, str]]:
    """transformers' models around a module, with what its name is within each."""
    steps = name.split(".")
    for depth in range(len(steps)):
        owner = _module_at(model, ".".join(steps[:depth]))
        if hasattr(type(owner), "get_expanded_tied_weights_keys"):
            yield owner, ".".join(steps[depth:])


def tied_slots(model: nn.Module) -> list[list[str]]:
    """The dense layers that share one weight, or will once transformers has loaded them."""
    by_key = {slot.weight: name for name, slot in slots(model).items()}
    weights = {
        key: id(each)
        for key, each in model.named_parameters(remove_duplicate=False)
        if key in by_key
    }
    for path, owner in model.named_modules(remove_duplicate=False):
        for pair in (getattr(owner, "all_tied_weights_keys", None) or {}).items():
            keys = [joined(path, each) for each in pair]
            if all(key in weights and model.get_parameter(key).is_meta for key in keys):
                old, new = (weights[key] for key in keys)
                weights = {key: new if each == old else each for key, each in weights.items()}
    groups: dict[int, list[str]] = {}
    for key, weight in weights.items():
        groups.setdefault(weight, []).append(by_key[key])
    return [names for names in groups.values() if len(names) > 1]


def _forget_ties(model: nn.Module, key: str) -> None:
    """transformers would look for this parameter whenever it ties or saves weights."""
    for owner, own_key in _tying_models(model, key):
        known = getattr(owner, "all_tied_weights_keys", None) or {}
        if any(own_key in pair for pair in known.items()):
            for table, pairs in (
                ("_tied_weights_keys", owner.get_expanded_tied_weights_keys()),
                ("all_tied_weights_keys", known),
            ):
                setattr(owner, table, dict(pair for pair in pairs.items() if own_key not in pair))


def _adds_nothing(kind: type, base: type) -> bool:
    added = (name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each))
    return all(name in _IDLE or (name.startswith("__") and name != "__call__") for name in added)


def packed_twin(old: Any, layer: PackedLinear) -> Packed:
    """A module like `old`, with the layer's parts in place of its weight."""
    is_embedding = isinstance(old, nn.Embedding | PackedEmbedding)
    packed, base = (PackedEmbedding, nn.Embedding) if is_embedding else (PackedLinear, nn.Linear)
    if isinstance(old, Packed):
        old._restore()
        twin = heir_of(old, object.__new__(type(old)))
        twin._drop_parts()
        for name in ("_tied", "_repacking", "_mode"):
            vars(twin).pop(name, None)
        old._untie()
        dtype = old._dtype
    else:
        old = settled(old)
        is_plain = not isinstance(old, base) or _adds_nothing(type(old), base)
        twin = heir_of(old, object.__new__(packed) if is_plain else new_mixed(packed, type(old)))
        dtype = old.weight.dtype
        for held in (twin._parameters, twin._buffers, vars(twin)):
            held.pop("weight", None)
        for name in packed._SIZES[:2]:
            vars(twin).pop(name, None)
        if not isinstance(old, base):
            twin._transposed = True
    own = ("format", "_count", "_shape", "_all_columns", *["_mode"] * bool(layer._mode))
    vars(twin).update({name: vars(layer)[name] for name in own}, _dtype=dtype)
    twin._buffers.update({name: layer._buffers[name] for name in layer._stored_names()})
    if is_embedding:
        twin._quantizing(None)
    if layer.bias is not None:
        twin.bias = layer.bias
    return twin  # type: ignore[no-any-return]


def _half(bias: Tensor, name: str, is_concatenated: bool) -> Tensor:
    index = _HALVES.index(name)
    return bias.chunk(2, -1)[index] if is_concatenated else bias[..., index::2]


def _is_full(projection: nn.Module | None) -> bool:
    return projection is not None and None not in projection._modules.values()


def _place_experts(model: nn.Module, name: str, slot: Slot, layer: PackedLinear) -> Packed:
    path, projection, expert = _PROJECTION.fullmatch(name).groups()  # type: ignore[union-attr]
    module = _module_at(model, path)
    if not isinstance(module, Experts):
        old, projections = module, _dense_projections(module)
        module = heir_of(old, new_mixed(_experts_class(old), type(old)))  # type: ignore[arg-type]
        module._projections = projections
        module._dtype = old.down_proj.dtype
        model.set_submodule(path, module)
    whole = slot.weight.rpartition(".")[2]
    module._parameters.pop(whole, None)
    if layer.bias is None and (bias := module._parameters.get(f"{whole}_bias")) is not None:
        share = bias if projection == whole else _half(bias, projection, module.is_concatenated)
        share = share if expert is None else share[int(expert)]
        layer.bias = bias if share is bias else nn.Parameter(share.clone(), bias.requires_grad)  # type: ignore[assignment]
    layer._dtype, layer._transposed = module._dtype, slot.transposed
    layer.train(module.training)
    if expert is None:
        module._modules[projection] = layer
    else:
        if not isinstance(module._modules.get(projection), nn.ModuleList):
            count = module._projections[whole][0][0]
            module._modules[projection] = nn.ModuleList([None] * count)  # type: ignore[list-item]
        module._modules[projection][int(expert)] = layer
    # Halves and single experts come one by one, and each may need its share of the dense bias.
    if all(
        _is_full(module._modules.get(each))
        for each in ([whole] if projection == whole else _HALVES)
    ):
        module._parameters.pop(f"{whole}_bias", None)
    return layer


def place(model: nn.Module, name: str, layer: PackedLinear) -> Packed:
    """Puts the layer's parts, and its bias if it has one, in a slot. Gives what now holds them."""
    slot = find_slot(model, name)
    if slot is None:
        raise ValueError(f"{name} is no weight of {type(model).__name__} that can be packed")
    if tuple(layer._shape) != slot.shape:
        raise ValueError(f"expected {name} to be {list(slot.shape)}, but got {layer._shape}")
    if slot.kind == "embedding" and layer.bias is not None:
        raise ValueError(f"{name} is an embedding, which has no bias")
    _forget_ties(model, slot.weight)
    if slot.kind == "experts":
        return _place_experts(model, name, slot, layer)
    twin = packed_twin(model.get_submodule(name), layer)
    model.set_submodule(name, twin)
    return twin


def tie(model: nn.Module, name: str, source: str) -> Packed:
    """Gives a slot the very parts of a packed layer, from now on."""
    first: Any = model.get_submodule(source)
    if (layer := _module_at(model, name)) is not first:
        layer = place(model, name, PackedLinear(first.parts, first.format, None, first._shape))
        group = [*(first._tied or [first]), layer]
        for each in group:
            each._tied = group
        first._share()
    return layer  # type: ignore[no-any-return]
