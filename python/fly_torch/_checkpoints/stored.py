"""A checkpoint as its reader found it. Its tensors are mapped from their files, not read."""

import collections
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from fly_torch._checkpoints import pages
from fly_torch._checkpoints.errors import some
from fly_torch._checkpoints.names import Names
from fly_torch._checkpoints.places import Place, Places
from fly_torch._checkpoints.scaled import divide_output
from fly_torch._checkpoints.skeletons import skeleton_of
from fly_torch._formats import find_format
from fly_torch._formats.format import Share, describe
from fly_torch._nn.activations import CHECKPOINT, Activations, asked_for
from fly_torch._nn.experts import stack
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.obstacles import rewritten_layers
from fly_torch._nn.packed import DENSE
from fly_torch._nn.slots import Slot, find_slot, place, tie, tied_slots

# What a model computes for itself, and the parts of a model that only training or drafting runs.
_UNUSED = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_bias|bias|causal_mask)$",
    r"(^|\.)mtp(_layers)?\.",
    r"^(\w+\.)?pooler\.dense\.",
    r"^cls\.seq_relationship\.",
)


def _decoded(layer: PackedLinear) -> Tensor:
    weight: Tensor = layer.float().weight
    return weight


def _warn_of_decoded(names: list[str]) -> None:
    if names:
        message = f"no packed layer can stand for {some(names)}: decoded to dense weights"
        warnings.warn(message, stacklevel=3)


def _chunks(layer: PackedLinear, count: int) -> list[PackedLinear]:
    """The layer's rows in equal pieces, or none if its blocks do not allow that."""
    pieces, weights = [], _decoded(layer).chunk(count)
    for index, weight in enumerate(weights):
        share = Share(layer._shape, 0, index, count)
        bias = None if layer.bias is None else layer.bias.detach().chunk(count)[index].clone()
        try:
            parts = [each.clone() for each in find_format(layer.format).shard(layer.parts, share)]
            piece = PackedLinear(parts, layer.format, bias, weight.shape, layer.order)
            pieces.append(piece._quantizing(layer._activations))
        except ValueError:
            return []
    return pieces if all(map(torch.equal, map(_decoded, pieces), weights)) else []


class Layers:
    """Gathers a model's packed layers. A reader takes their parts out of `tensors`, and adds them
    by the names that they are stored under."""

    def __init__(
        self,
        skeleton: Any,
        tensors: dict[str, Tensor],
        own_names: bool = False,
        transforms: Iterable[Any] = (),
    ) -> None:
        self.skeleton, self.tensors = skeleton, tensors
        self.names = Names(skeleton, own_names, transforms)
        self.names.notice(tensors)
        self.places = Places(skeleton, self.names)
        self.files: list[str] = []
        self.metadata: dict[str, str] = {}
        ignored = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
        self.unused = [*_UNUSED, *ignored]
        # The stored names that transformers is to pass over, if it reads the files itself.
        self.taken: list[str] = []
        # The user's `activations`.
        self.asked: str | None = None
        # The rest are by the model's names.
        self.layers: dict[str, Any] = {}
        # For a layer that is not stored, the one whose parts it shares.
        self.ties: dict[str, str] = {}
        self.tied_activations: dict[str, Activations | None] = {}
        self.divisors: dict[str, Tensor] = {}
        self._experts: dict[str, dict[int, PackedLinear]] = collections.defaultdict(dict)
        # By each stored layer, and then by each projection of experts, its tensors as they lie in
        # the files. One that a reader only checked would keep its neighbours' pages in memory.
        self._mapped: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._decoded: list[str] = []
        self._foreign: set[str] = set()

    def slot(self, name: str) -> Slot:
        """By its name in the model."""
        slot = find_slot(self.skeleton, name)
        assert slot is not None, name
        return slot

    def is_unused(self, stored: str) -> bool:
        """Of a layer or a tensor that the model has no place for, and that changes no result."""
        if self.names.route(stored) or self.places.find(stored):
            return False
        spellings = self.names.spellings(stored)
        names = (stored, f"{stored}.weight", spellings[0])
        if any(re.search(pattern, name) for name in names for pattern in self.unused):
            return True
        # A head or a tower that this model lacks is outside all that it runs.
        is_foreign = all(map(self._is_outside, spellings))
        if is_foreign:
            self._foreign.add(stored)
        return is_foreign

    def _adds_zero(self, stored: str) -> bool:
        layer, _, ending = stored.rpartition(".")
        is_extra = ending == "bias" and not self.names.route(stored) and self.places.find(layer)
        return bool(is_extra and not self.tensors[stored].float().any())

    def _is_outside(self, name: str) -> bool:
        module = self.skeleton
        for step in name.split("."):
            if step not in module._modules:
                return isinstance(module, PreTrainedModel) and not hasattr(module, step)
            if (module := module._modules[step]) is None:
                return True
        return False

    def _place_of(self, stored: str) -> Place:
        if found := self.places.find(stored):
            if 0 in found.shape:
                raise ValueError(f"{stored} is packed, but the config gives it no weights")
            return found
        raise ValueError(
            f"{stored} is packed, but is no linear layer of {type(self.skeleton).__name__}: "
            "check that the config belongs to these weights"
        )

    def shape_of(self, stored: str) -> tuple[int, ...]:
        """[N, K], or [experts, N, K], where K counts the inputs."""
        return tuple(self._place_of(stored).shape)

    def find(self, stored: str) -> tuple[str, tuple[int, ...]]:
        """A layer's name in the model, and the shape of its weight."""
        found = self._place_of(stored)
        name = found.names[0] if found.names else found.key.removesuffix(".weight")
        if found.expert is not None:
            parent, _, projection = name.rpartition(".")
            name = f"{parent}.{found.expert}.{projection}"
        return name, tuple(found.shape)

    def module_of(self, stored: str) -> nn.Module | None:
        """The dense module, unless it holds experts."""
        path, _, parameter = self._place_of(stored).key.rpartition(".")
        return self.skeleton.get_submodule(path) if parameter == "weight" else None

    def add(
        self,
        stored: str,
        format: str,
        parts: Sequence[Tensor],
        order: Tensor | None = None,
        activations: Activations | None = None,
    ) -> None:
        found = self._place_of(stored)
        try:
            layer = PackedLinear(parts, format, self._bias(stored, found), found.shape, order)
            layer._quantizing(activations)
        except ValueError as error:
            raise ValueError(f"{stored}: {error}") from None
        mapped = self._mapped.pop(stored, [])
        if found.expert is not None:
            self._mapped[found.names[0]] += mapped
            self._keep(self._experts[found.names[0]], found.expert, layer, stored)
        elif len(found.names) == 1:
            self._keep(self.layers, found.names[0], layer, stored)
        elif found.names and (pieces := _chunks(layer, len(found.names))):
            for name, piece in zip(found.names, pieces, strict=True):
                self._keep(self.layers, name, piece, stored)
        else:
            key = f"{stored}.weight" if self.names.route(f"{stored}.weight") else stored
            self._keep(self.tensors, key, _decoded(layer), stored)
            if layer.bias is not None:
                self.tensors[f"{stored}.bias"] = layer.bias.detach()
            self._decoded.append(stored)

    @staticmethod
    def _keep(held: dict[Any, Any], key: object, value: object, stored: str) -> None:
        if key in held:
            raise ValueError(f"{stored} is stored twice: remove the copy that is stale")
        held[key] = value

    def _bias(self, stored: str, found: Place) -> Tensor | None:
        """A bias that the dense layer has a place for is loaded as that layer's."""
        key = f"{stored}.bias"
        slot = self.slot(found.names[0]) if found.names else None
        route = self.names.route(key)
        if route and not (slot and slot.kind == "experts"):
            return None
        bias = self.tensors.pop(key, None)
        if bias is None and slot and slot.kind == "experts":
            bias = self.tensors.pop(f"{stored}_bias", None)
        if bias is None:
            return None
        if not bias.is_floating_point() or bias.element_size() < 2:
            raise ValueError(f"expected a bias of floats, but got {describe(bias)}")
        # Some writers give every layer a bias, of zeros.
        return bias if (slot and slot.bias) or bias.any() else None

    def add_halves(self, stored: str, *halves: tuple[str, Sequence[Tensor]]) -> None:
        """The two halves of a `gate_up_proj` of experts."""
        for half, (format, parts) in zip(("gate", "up"), halves, strict=True):
            self.add(f"{stored.removesuffix('gate_up_proj')}{half}_proj", format, parts)

    def divide_output(self, stored: str, scales: Tensor) -> None:
        """AWQ divides an activation's output by what it multiplied the next weight by."""
        for name in self.names.spellings(stored):
            parent, _, child = name.rpartition(".")
            try:
                siblings = dict(self.skeleton.get_submodule(parent).named_children())
            except AttributeError:
                continue
            if child in siblings:
                found = (find_slot(self.skeleton, f"{parent}.{each}") for each in siblings)
                widths = {each.shape[-1] for each in found if each}
                if not scales.is_floating_point() or scales.ndim != 1 or len(scales) not in widths:
                    raise ValueError(
                        f"expected {stored}.scales to be floats, one for each input of the next "
                        f"layer, but got {describe(scales)}"
                    )
                self.divisors[name] = scales
                return
        raise ValueError(f"{stored}.scales belongs to no module of {type(self.skeleton).__name__}")

    def complete(self) -> None:
        """Once all layers have been added."""
        for key in [key for key in self.tensors if self.is_unused(key) or self._adds_zero(key)]:
            del self.tensors[key]
        if self._experts:
            self._add_dense_experts()
        # A module's projections lie between each other in a file, and so share pages.
        for _, names in itertools.groupby(sorted(self._experts), lambda it: it.rpartition(".")[0]):
            copied: list[Tensor] = []
            for name in names:
                experts = self._experts.pop(name)
                stacked = stack(name, self._in_order(name, experts))
                self.layers |= stacked
                # Experts that stay apart keep their pages, which a reader may have written to.
                if name in stacked:
                    copied += [part for each in experts.values() for part in each.parts]
                    copied += self._mapped.pop(name)
                    pages.release(copied, self.files)
        self._mapped.clear()
        self.tie_absent()
        _warn_of_decoded(self._decoded)
        if self._foreign:
            warnings.warn(
                f"{type(self.skeleton).__name__} has no part for {some(self._foreign)}: left out",
                stacklevel=2,
            )
        self._decoded, self._foreign = [], set()

    def dense_keys(self) -> set[str]:
        """Those of the model's keys that the remaining tensors fill."""
        return {key for each in map(self.names.route, self.tensors) if each for key in each.keys}

    def replaced_keys(self) -> set[str]:
        """Those of the model's keys that the packed layers stand for."""
        keys = {self.slot(name).weight for name in (*self.layers, *self.ties)}
        biases = (self.slot(name).bias for name, it in self.layers.items() if it.bias is not None)
        return keys | set(filter(None, biases))

    def tie_absent(self) -> None:
        """Of the layers that share a weight, a checkpoint stores one."""
        dense, sources = self.dense_keys(), getattr(self.skeleton, "all_tied_weights_keys", {})
        for group in tied_slots(self.skeleton):
            packed = [name for name in group if name in self.layers]
            for name in group if packed else ():
                key = self.slot(name).weight
                source = sources.get(key, "")
                if name not in self.layers and not dense & {key, source}:
                    own = source.removesuffix(".weight")
                    self.ties.setdefault(name, own if own in packed else packed[0])

    def _add_dense_experts(self) -> None:
        """A quantiser may leave some of a module's experts, or one half of each, as they were."""
        packed = {self.slot(each).weight for each in self._experts}
        for key in [key for key in self.tensors if key.endswith(".weight")]:
            stored = key.removesuffix(".weight")
            found = self.places.find(stored)
            is_expert = found is not None and found.expert is not None
            if found and is_expert and (found.key in packed or not self.names.route(key)):
                self.add(stored, DENSE, [self.tensors.pop(key)])

    def _in_order(self, name: str, experts: dict[int, PackedLinear]) -> list[PackedLinear]:
        count = self.slot(name).shape[0]
        if len(experts) != count or max(experts) >= count:
            first = next((each for each in range(count) if each not in experts), None)
            fault = (
                f"has an expert {max(experts)}" if first is None else f"lacks the expert {first}"
            )
            raise ValueError(f"the config gives {name} {count} experts, but the checkpoint {fault}")
        return [experts[each] for each in range(count)]

    def _set_activations(self, model: nn.Module) -> None:
        asked = None if self.asked == CHECKPOINT else asked_for(self.asked)
        for name in (*self.layers, *self.ties):
            if isinstance(layer := model.get_submodule(name), PackedLinear):
                if name in self.tied_activations:
                    layer._quantizing(self.tied_activations[name])
                if asked is not None and not layer._is_plain:
                    layer._quantizing(asked)

    def install(self, model: nn.Module) -> None:
        """Once it is complete."""
        for name, layer in self.layers.items():
            place(model, name, layer)
        for name, source in self.ties.items():
            tie(model, name, source)
        self._set_activations(model)
        for name, scales in self.divisors.items():
            divide_output(model.get_submodule(name), scales)
        rewritten = rewritten_layers(model)
        _warn_of_decoded([name for name in self.layers if model.get_submodule(name) in rewritten])
        for layer in rewritten:
            if isinstance(layer, PackedLinear):
                layer.unpack_()


class Checkpoint(Layers):
    """Of the transformers model that a config describes."""

    def __init__(
        self,
        config: Any,
        tensors: dict[str, Tensor],
        own_names: bool = False,
        key_mapping: dict[str, str] | None = None,
    ) -> None:
        skeleton = skeleton_of(config)
        transforms = get_model_conversion_mapping(skeleton, key_mapping)
        super().__init__(skeleton, tensors, own_names, transforms)
        self.config = config
        for key, tensor in tensors.items():
            self._mapped[key.rpartition(".")[0]].append(tensor)
