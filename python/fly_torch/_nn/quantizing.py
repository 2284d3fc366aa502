"""`quantize_`: which weights it packs, and what it says of the rest."""

import collections
import fnmatch
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fly_torch import _formats
from fly_torch._nn.activations import asked_for
from fly_torch._nn.experts import pieces_of
from fly_torch._nn.heirs import settled
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.obstacles import obstacle, rewritten_layers
from fly_torch._nn.older_states import accept_missing_extras, accept_packed_keys, was_packed
from fly_torch._nn.packed import Packed
from fly_torch._nn.slots import Slot, find_slot, joined, place, slots, tie, tied_slots

Model = TypeVar("Model", bound=nn.Module)

_NOT_ASKED = "`embeddings=True` would pack it"
_MOST_NAMED = 8


@dataclass
class Choice:
    # The slots to pack. Those of a group share one weight.
    groups: list[list[str]]
    # By each reason for staying dense, the bytes of each weight.
    left: dict[str, dict[str, int]]
    # The dense layers that the first release would have packed.
    spared: list[str]

    def warn(self, stacklevel: int = 2) -> None:
        lines = []
        for reason, sizes in self.left.items():
            largest = sorted(sizes, key=lambda name: -sizes[name])
            named = [f"{name} ({sizes[name]:,} bytes)" for name in largest[:_MOST_NAMED]]
            if rest := largest[_MOST_NAMED:]:
                named.append(f"and {len(rest)} more ({sum(map(sizes.__getitem__, rest)):,} bytes)")
            lines.append(f"\n  {', '.join(named)}: {reason}")
        if lines:
            total = sum(sum(sizes.values()) for sizes in self.left.values())
            message = f"{total:,} bytes of weights stay dense (`skip` leaves them in silence):"
            warnings.warn(message + "".join(lines), stacklevel=stacklevel + 1)


def _holder(model: nn.Module, slot: Slot) -> tuple[nn.Module, str]:
    path, _, attribute = slot.weight.rpartition(".")
    return model.get_submodule(path), attribute


def _inputs_last(weight: Tensor, slot: Slot) -> Tensor:
    return weight.detach().mT if slot.transposed else weight.detach()


def _skipped(names: list[str], patterns: list[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise ValueError(f"`skip` has {pattern!r}, which names no module of the model")
        found |= {*matches, *fnmatch.filter(names, f"{pattern}.*")}
    return found


def _adapters(modules: dict[str, nn.Module]) -> tuple[str, ...]:
    """How the names start of what PEFT has added, which is there to be trained."""
    return tuple(
        f"{joined(path, each)}."
        for path, module in modules.items()
        for each in getattr(type(module), "adapter_layer_names", ())
    )


def _dense_groups(model: nn.Module, all_slots: dict[str, Slot]) -> list[dict[str, Slot]]:
    """Those of a group share one weight."""
    first_tied = {name: names[0] for names in tied_slots(model) for name in names}
    groups: dict[object, dict[str, Slot]] = collections.defaultdict(dict)
    for name, slot in all_slots.items():
        module, attribute = _holder(model, slot)
        if not isinstance(module, Packed) and isinstance(getattr(module, attribute, None), Tensor):
            groups[_holder(model, all_slots[first_tied.get(name, name)])][name] = slot
    return list(groups.values())


def _reason(model: nn.Module, group: dict[str, Slot], format: str, embeddings: bool) -> str | None:
    """Why a group stays dense."""
    kinds = {slot.kind for slot in group.values()}
    if "embedding" in kinds and not embeddings:
        return _NOT_ASKED if len(kinds) == 1 else f"an embedding shares it; {_NOT_ASKED}"
    if len({slot.transposed for slot in group.values()}) > 1:
        return "its layers read it in different directions"
    for slot in group.values():
        module, attribute = _holder(model, slot)
        if reason := obstacle(module, slot, _inputs_last(getattr(module, attribute), slot), format):
            return reason
    return None


def choose(
    model: nn.Module, format: str, skip: Iterable[str] = (), embeddings: bool = False
) -> Choice:
    """It reads no data, so the model may be on the meta device."""
    _formats.encoder_of(format)
    all_slots, modules = slots(model), dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped([*modules, *all_slots], [skip] if isinstance(skip, str) else list(skip))
    adapters, rewritten = _adapters(modules), rewritten_layers(model)
    # By each parameter, its keys. A slot's are taken out.
    others = collections.defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        others[parameter].append(key)

    choice, total = Choice([], collections.defaultdict(dict), []), 0
    for group in _dense_groups(model, all_slots):
        module, attribute = _holder(model, next(iter(group.values())))
        weight, names = getattr(module, attribute), list(group)
        total += weight.nbytes
        sharers = set(others.pop(weight, ())) - {slot.weight for slot in group.values()}
        for slot in group.values():
            for source in _sources(*_holder(model, slot)):
                others.pop(source, None)  # type: ignore[call-overload]
        if skipped.intersection(names):
            continue
        if not names[0].startswith(adapters):
            reason = f"it is also {min(sharers)}" if sharers else None
            reason = "its model writes to it" if module in rewritten else reason
            if not (reason := reason or _reason(model, group, format, embeddings)):
                choice.groups.append(names)
                continue
            choice.left[reason][" = ".join(names)] = weight.nbytes
        if was_packed(module) and not sharers and len(names) == 1:
            choice.spared += names

    for weight, (key, *_) in others.items():
        is_meant = key.rpartition(".")[0] in skipped or key.startswith(adapters)
        if not is_meant and _is_matrix(weight) and not key.endswith("bias"):
            choice.left["no packed layer stands for it"][key] = weight.nbytes
            total += weight.nbytes
    # Embeddings were not asked for, so they matter only where they are much of the model.
    if 3 * sum(choice.left[_NOT_ASKED].values()) <= total:
        del choice.left[_NOT_ASKED]
    return choice


def _sources(module: nn.Module, attribute: str) -> list[Tensor]:
    """The parameter of that name, or those that a parametrised one is computed from."""
    starts = (attribute, f"parametrizations.{attribute}.")
    return [each for key, each in module.named_parameters() if key.startswith(starts)]


def _is_matrix(weight: Tensor) -> bool:
    is_dense = not nn.parameter.is_lazy(weight) and weight.layout == torch.strided
    return is_dense and sum(size > 1 for size in weight.shape) > 1


def pack(model: nn.Module, names: list[str], format: str, activations: str | None) -> None:
    """Packs a group of slots."""
    group: dict[str, Any] = {name: find_slot(model, name) for name in names}
    # By each module that shares the weight, its names.
    paths = collections.defaultdict(list)
    for name, slot in group.items():
        paths[_holder(model, slot)[0]].append(name)
    module, attribute = _holder(model, group[names[0]])
    weight = getattr(settled(module), attribute)
    takes_dense = len(paths) > 1 or not was_packed(module)
    for ending, piece in pieces_of(_inputs_last(weight, group[names[0]]), format).items():
        # The kernel for a transposed weight with few rows is very slow to compile.
        parts = torch.ops.fly.quantize(piece.contiguous(), format)
        layer = PackedLinear(parts, format, None, piece.shape)
        placed = [place(model, names[0] + ending, layer)]
        placed += [
            tie(model, each[0] + ending, names[0] + ending) for each in [*paths.values()][1:]
        ]
        for packed in placed:
            if isinstance(packed, PackedLinear):
                packed._quantizing(asked_for(activations))
            if takes_dense:
                packed._takes_dense = True
            else:
                accept_missing_extras(packed)
    for first, *aliases in paths.values():
        for alias in aliases:
            model.set_submodule(
                group[alias].weight.rpartition(".")[0], _holder(model, group[first])[0]
            )


def quantize_(
    model: Model,
    format: str,
    skip: Iterable[str] = (),
    embeddings: bool = False,
    activations: str | None = None,
) -> Model:
    """Swaps the model's linear layers and experts for packed ones, in place, and gives the model.

    `skip` has names or patterns of modules to leave. With `embeddings`, those are packed too, with
    the output layers that are tied to them. A warning names the weights that have to stay dense.
    `activations` is how the new layers quantise their inputs, as for `torch.ops.fly.linear`.
    """
    asked_for(activations)
    if was_packed(model):
        raise ValueError("a layer cannot be swapped by itself: put it in an nn.Sequential")
    choice = choose(model, format, skip, embeddings)
    # Where warnings are errors, the model is then left whole.
    choice.warn()
    for names in choice.groups:
        pack(model, names, format, activations)
    for name in choice.spared:
        accept_packed_keys(model.get_submodule(name))
    return model
