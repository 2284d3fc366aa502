"""What becomes of a packed layer, given the name that it is stored under."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from fly_torch._checkpoints.names import Names, Route
from fly_torch._nn.slots import find_slot, slots

_STACKED = [("MergeModulelist", 0)]
# Some writers store experts one by one, though the model's own checkpoints have them fused.
_ONE_EXPERT = re.compile(r"(.*experts)\.(?:(\d+)\.(\w+)|(\w+)s\.(\d+))")


class Place(NamedTuple):
    # The packed layers that it becomes or is a part of. With none, it has to be decoded.
    names: list[str]
    # As it is stored.
    shape: Sequence[int]
    # The first of the dense weights that it stands for.
    key: str
    expert: int | None = None


class Places:
    def __init__(self, model: nn.Module, names: Names) -> None:
        self._model, self._names = model, names
        self.slots = slots(model)
        self._by_weight = {slot.weight: name for name, slot in self.slots.items()}
        self._found: dict[str, Place | None] = {}

    def find(self, stored: str) -> Place | None:
        if stored not in self._found:
            self._found[stored] = self._mapped(stored) or self._unmapped(stored)
        return self._found[stored]

    def _mapped(self, stored: str) -> Place | None:
        for key in (f"{stored}.weight", stored):
            if route := self._names.route(key):
                return self._along(key, route)
        return None

    def _along(self, stored: str, route: Route) -> Place | None:
        names = [self._by_weight[key] for key in route.keys if key in self._by_weight]
        if len(names) == len(route.keys):
            slot, steps = self.slots[names[0]], route.steps
            # A packed weight has its inputs last, whichever way the dense one lies.
            if not steps or (slot.kind == "experts" and steps == [("Transpose", None)]):
                return Place(names, slot.shape, route.key)
            if slot.kind == "experts" and not slot.transposed:
                expert = int(re.findall(r"\.(\d+)(?=\.)", f".0.{stored}")[-1])
                if steps == _STACKED:
                    return self._expert(names[0], expert)
                parent, _, child = names[0].rpartition(".")
                if steps == [*_STACKED, ("Concatenate", 1)] and child == "gate_up_proj":
                    return self._expert(f"{parent}.{('gate', 'up')[route.source]}_proj", expert)
            if steps != [("Chunk", 0)] or slot.transposed:
                names = []
        else:
            names = []
        shape = self._names.shape_before(stored, route)
        return Place(names, shape, route.key) if shape and len(shape) > 1 else None

    def _unmapped(self, stored: str) -> Place | None:
        for name in self._names.spellings(stored):
            if slot := find_slot(self._model, name):
                return Place([name], slot.shape, slot.weight)
            if match := _ONE_EXPERT.fullmatch(name):
                projection, expert = match[3] or match[4], int(match[2] or match[5])
                if place := self._expert(f"{match[1]}.{projection}", expert):
                    return place
        return None

    def _expert(self, name: str, expert: int) -> Place | None:
        slot = find_slot(self._model, name)
        if slot is None or slot.kind != "experts" or expert >= slot.shape[0]:
            return None
        return Place([name], slot.shape[1:], slot.weight, expert)
