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
from fly_torch._nn.heirs import settled
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.obstacles import obstacle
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


def _skipped(model: nn.Module, names: Iterable[str], patterns: list[str]) -> set[str]:
    """The names of all modules, slots and parameters that are to be left."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [*modules, *names, *dict(model.named_parameters(remove_duplicate=False))]
    found = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(known, pattern)):
            raise ValueError(f"`skip` has {pattern!r}, which names no module of the model")
        found |= {*matches, *fnmatch.filter(known, f"{pattern}.*")}
    return found


def _adapters(model: nn.Module) -> tuple[str, ...]:
    """How the names start of what PEFT has added, which is there to be trained."""
    return tuple(
        f"{joined(path, each)}."
        for path, module in model.named_modules(remove_duplicate=False)
        for each in getattr(type(module), "adapter_layer_names", ())
    )


def choose(
    model: nn.Module, format: str, skip: Iterable[str] = (), embeddings: bool = False
) -> Choice:
    """It reads no data, so the model may be on the meta device."""
    if _formats.find_format(format).encode is None:
        _formats.encode(format, torch.empty(0))
    all_slots, adapters = slots(model), _adapters(model)
    skipped = _skipped(model, all_slots, [skip] if isinstance(skip, str) else list(skip))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    keys_of = collections.defaultdict(list)
    for key, parameter in parameters.items():
        keys_of[id(parameter)].append(key)

    holders = {name: _holder(model, slot) for name, slot in all_slots.items()}
    first_tied = {name: names[0] for names in tied_slots(model) for name in names}
    groups = collections.defaultdict(list)
    for name, (module, attribute) in holders.items():
        if (
            not isinstance(module, Packed)
            and attribute not in module._modules
            and hasattr(module, attribute)
        ):
            groups[holders[first_tied.get(name, name)]].append(name)

    choice, seen, total = Choice([], collections.defaultdict(dict), []), set(), 0
    for (module, attribute), names in groups.items():
        group = [all_slots[name] for name in names]
        keys = {slot.weight for slot in group}
        weight = getattr(module, attribute)
        users = {key for each in keys & parameters.keys() for key in keys_of[id(parameters[each])]}
        seen |= users | {
            joined(name, each) for name in names for each in _own_keys(holders[name][0], attribute)
        }
        seen |= {slot.bias for slot in group if slot.bias}
        total += weight.nbytes
        if skipped & {*names, *users}:
            continue
        if any(name.startswith(adapters) for name in names):
            choice.spared += names[: was_packed(module)]
            continue
        if others := users - keys:
            reason: str | None = f"it is also {min(others)}"
        elif len({slot.transposed for slot in group}) > 1:
            reason = "its layers read it in different directions"
        elif not embeddings and any(slot.kind == "embedding" for slot in group):
            reason = _NOT_ASKED
            if any(slot.kind != "embedding" for slot in group):
                reason = f"an embedding shares it; {_NOT_ASKED}"
        else:
            rows = _inputs_last(weight, group[0])
            found = (obstacle(holders[each][0], all_slots[each], rows, format) for each in names)
            reason = next(filter(None, found), None)
            choice.spared += names[: bool(reason) and was_packed(module)]
        if reason:
            choice.left[reason][" = ".join(names)] = weight.nbytes
        else:
            choice.groups.append(names)

    for keys_of_one in keys_of.values():
        weight = parameters[keys_of_one[0]]
        is_known = any(
            key in seen or key in skipped or key.startswith(adapters) for key in keys_of_one
        )
        if not is_known and _is_matrix(weight):
            choice.left["no packed layer stands for it"][keys_of_one[0]] = weight.nbytes
            total += weight.nbytes
    # Embeddings were not asked for, so they matter only where they are much of the model.
    if 3 * sum(choice.left[_NOT_ASKED].values()) <= total:
        del choice.left[_NOT_ASKED]
    return choice


def _own_keys(module: nn.Module, attribute: str) -> list[str]:
    """Of the parameters that a parametrised weight is computed from."""
    starts = (f"{attribute}_", f"parametrizations.{attribute}.")
    return [key for key, _ in module.named_parameters() if key.startswith(starts)]


def _is_matrix(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and sum(size > 1 for size in weight.shape) > 1


def pack(model: nn.Module, names: list[str], format: str, weight: Tensor | None = None) -> None:
    """Packs a group of slots. `weight` lies as the model's own does, which is the default."""
    first: Any = find_slot(model, names[0])
    holders = [_holder(model, find_slot(model, name)) for name in names]  # type: ignore[arg-type]
    if weight is None:
        weight = getattr(settled(holders[0][0]), holders[0][1])
    weight = _inputs_last(weight, first)
    # A user's format says nothing of how it takes several weights at once.
    is_split = weight.ndim == 3 and not _formats.find_format(format).stacks
    pieces = {f".{at}": each for at, each in enumerate(weight)} if is_split else {"": weight}
    takes_dense = len({module for module, _ in holders}) > 1 or not was_packed(holders[0][0])
    for ending, piece in pieces.items():
        source, placed = names[0] + ending, {}
        parts = torch.ops.fly.quantize(piece, format)
        layer = PackedLinear(parts, format, None, piece.shape)
        for name, (module, _) in zip(names, holders, strict=True):
            if module in placed:
                # It is one module with several names.
                path = name if first.kind != "experts" else name.rpartition(".")[0]
                model.set_submodule(path, placed[module])
                continue
            packed = tie(model, name + ending, source) if placed else place(model, source, layer)
            if takes_dense:
                packed._takes_dense = True
            else:
                accept_missing_extras(packed)
            placed[module] = (
                packed if first.kind != "experts" else _holder(model, find_slot(model, name))[0]
            )  # type: ignore[arg-type]


def quantize_(
    model: Model, format: str, skip: Iterable[str] = (), embeddings: bool = False
) -> Model:
    """Swaps the model's linear layers and experts for packed ones, in place, and gives the model.

    `skip` has names or patterns of modules to leave. With `embeddings`, those are packed too, with
    the output layers that are tied to them. A warning names the weights that have to stay dense.
    """
    if was_packed(model):
        raise ValueError("a layer cannot be swapped by itself: put it in an nn.Sequential")
    choice = choose(model, format, skip, embeddings)
    # Where warnings are errors, the model is then left whole.
    choice.warn()
    for names in choice.groups:
        pack(model, names, format)
    for name in choice.spared:
        accept_packed_keys(model.get_submodule(name))
    return model
