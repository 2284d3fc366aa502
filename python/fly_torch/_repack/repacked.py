"""One weight's repacked tensors. Our own kernels make them, so that nothing else takes memory."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fly_torch._frontend.chips import has_unknown_chip
from fly_torch._frontend.direct_ops import Body
from fly_torch._frontend.fakes import Spec
from fly_torch._frontend.isolation import isolated
from fly_torch._frontend.planner import record_body, replay
from fly_torch._frontend.records import recorded
from fly_torch._frontend.trace import run_natively
from fly_torch._ops.activations import has_integer_codes
from fly_torch._repack.layout import Taste
from fly_torch._repack.recipes import Grouping, Recipe, recipe_for
from fly_torch._repack.terms import NoRepackError, Term, evaluate

# A GPU works a word at a time, and a CPU a vector at a time.
TASTES = {
    "cuda": Taste(runs=(1, 4), widest_word=32, least_group=1),
    "cpu": Taste(runs=(32, 32), widest_word=8, least_group=32),
}


def _run(step: Callable[..., list[Tensor]], recipe: Recipe, *tensors: Tensor) -> list[Tensor]:
    """Tracing a step takes longer than running it on a whole model, so its kernels are recorded."""
    facts = step.__name__, recipe.digest, str(tensors[0].device), str(torch.__version__)
    if facts not in recipe.programs:
        try:
            record = functools.partial(record_body, Body(step, (recipe,)), tensors)
            recipe.programs[facts] = recorded("repack", facts, record)
        except ValueError as error:
            raise NoRepackError(str(error)) from error
    return replay(recipe.programs[facts], [each.contiguous() for each in tensors], run_natively)


def _sorting(grouping: Grouping, parts: dict[Term, Tensor]) -> Tensor:
    with torch.device(next(iter(parts.values())).device):
        groups, order = evaluate(grouping.index, parts).long().sort(stable=True)
        even = torch.arange(grouping.count).repeat_interleave(len(order) // grouping.count)
    if not torch.equal(groups, even):
        raise NoRepackError("its groups are not equally large")
    return order.int()


class Repacked:
    """`parts`, `format` and `order` are as a packed layer's."""

    def __init__(
        self,
        parts: Sequence[Tensor],
        format: str,
        shape: Sequence[int],
        order: Tensor | None,
        activations: str | None = None,
    ) -> None:
        """Raises NoRepackError."""
        device = parts[0].device
        if device.type not in TASTES or has_unknown_chip(device):
            raise NoRepackError(f"we have no kernels for its device, {device}")
        taste = TASTES[device.type]
        if device.type == "cpu" and has_integer_codes(activations):
            taste = taste._replace(deals=True)
        with isolated():
            recipe = recipe_for(format, tuple(map(Spec.of, parts)), tuple(shape), taste)
            if isinstance(recipe, str):
                raise NoRepackError(recipe)
            given = dict(zip(recipe.parts, parts, strict=True))
            self._recipe, self.format, self.order = recipe, recipe.format, order
            self._sorting = [_sorting(recipe.grouping, given)] if recipe.grouping else []
            self.parts = _run(Recipe.repack, recipe, *parts, *self._sorting)
            self.parts += [given[each] for each in recipe.kept]
            moves = any(not torch.equal(it, it.sort().values) for it in self._sorting)
            self._check(parts, moves)
            if moves:
                self.order = self._sorting[0] if order is None else order[self._sorting[0]]

    def _way_back(self) -> list[Tensor]:
        return [*self.parts, *(each.argsort().int() for each in self._sorting)]

    def _check(self, parts: Sequence[Tensor], moves_columns: bool) -> None:
        recipe = self._recipe
        if any(it.any() for it in _run(Recipe.lost_bits, recipe, *parts, *self._way_back())):
            raise NoRepackError("it stores bits that its decode does not read")
        if moves_columns not in recipe.proofs:
            if _run(Recipe.changed_weights, recipe, *parts, *self.parts, *self._sorting)[0].any():
                raise NoRepackError("the decode that was derived for it gives other weights")
            recipe.proofs.add(moves_columns)

    def restored(self) -> list[Tensor]:
        recipe = self._recipe
        with isolated():
            moved = iter(_run(Recipe.restore, recipe, *self._way_back()))
        kept = dict(zip(recipe.kept, self.parts[recipe.layout.tensor_count() :], strict=True))
        return [kept[each] if each in kept else next(moved) for each in recipe.parts]
