"""A repack's three functions: into the new tensors, back to the parts, and on to the weight."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fly_torch._formats import add_derived
from fly_torch._frontend.fakes import Spec
from fly_torch._frontend.records import build_identity
from fly_torch._repack.bits import as_integers, bits_of, parts_behind
from fly_torch._repack.groups import steps_of
from fly_torch._repack.layout import LANES, Field, Layout, Taste, words_for
from fly_torch._repack.reading import opened, part_terms, read_decode, repeated
from fly_torch._repack.terms import (
    NoRepackError,
    Term,
    evaluate,
    in_order,
    substituted,
    text_of,
)

MOST_GROWTH = 1.1


@dataclass(frozen=True)
class Grouping:
    """Columns name their groups at run time. Sorted by those, they have groups of one size."""

    index: Term
    count: int


@dataclass(frozen=True, eq=False)
class Recipe:
    """Its functions take the order of the columns last, if it has a grouping."""

    parts: Sequence[Term]
    original: Term
    # As a function of the layout's fields, and of the parts that are kept as they are.
    weight: Term
    kept: Sequence[Term]
    layout: Layout
    grouping: Grouping | None
    programs: dict[Any, Any] = field(default_factory=dict)
    # Whether columns were moved, each time that its weight was compared with the original's.
    proofs: set[bool] = field(default_factory=set)

    @functools.cached_property
    def digest(self) -> str:
        text = "\n".join(
            [
                build_identity(),
                *text_of(self.original),
                str([(it.dtype, it.shape) for it in self.parts]),
                str(
                    [
                        self.layout.run,
                        self.layout.dealt,
                        *(word.width for word in self.layout.words),
                    ]
                ),
            ]
        )
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    @functools.cached_property
    def format(self) -> str:
        """A private one, whose parts are the new tensors and then the kept parts."""
        return add_derived(self.digest, self.decode)

    def _given(self, parts: Sequence[Tensor]) -> dict[Term, Tensor]:
        return dict(zip(self.parts, parts, strict=False))

    def repack(self, *parts: Tensor) -> list[Tensor]:
        values = self._given(parts)
        for word in self.layout.words:
            for each, _ in word.fields:
                evaluate(each.term, values)
        code, *others = (word.join(values) for word in self.layout.words)
        return self.layout.store(code[..., parts[-1]] if self.grouping else code, *others)

    def _fields(
        self, tensors: Sequence[Tensor], places: Tensor | None = None
    ) -> dict[Term, Tensor]:
        code, *others = self.layout.load(tensors[: self.layout.tensor_count()])
        words = zip(
            self.layout.words, [code if places is None else code[..., places], *others], strict=True
        )
        return {term: value for word, tensor in words for term, value in word.split(tensor).items()}

    def decode(self, *tensors: Tensor) -> Tensor:
        kept = zip(self.kept, tensors[self.layout.tensor_count() :], strict=False)
        return evaluate(self.weight, self._fields(tensors) | dict(kept))

    def restore(self, *tensors: Tensor) -> list[Tensor]:
        """The parts that are not kept. It takes each column's place, in place of the order."""
        found = parts_behind(self._fields(tensors, tensors[-1] if self.grouping else None))
        return [found[each] for each in self.parts if each not in self.kept]

    def lost_bits(self, *tensors: Tensor) -> list[Tensor]:
        """Takes the parts, and then what `restore` does."""
        given = self._given(tensors)
        moved = [given[each] for each in self.parts if each not in self.kept]
        pairs = zip(moved, self.restore(*tensors[len(self.parts) :]), strict=True)
        return [(as_integers(old) != as_integers(new)).any(-1) for old, new in pairs]

    def changed_weights(self, *tensors: Tensor) -> list[Tensor]:
        """Takes the parts, the repacked ones and perhaps the order."""
        old, new = (
            evaluate(self.original, self._given(tensors)),
            self.decode(*tensors[len(self.parts) :]),
        )
        old = old[..., tensors[-1]] if self.grouping else old
        return [((old != new) & ~(old.isnan() & new.isnan())).any(-1)]


def _is_field(it: Term, shape: Sequence[int]) -> bool:
    return it.shape == tuple(shape) and bits_of(it) is not None


def _ancestors(it: Term) -> set[Term]:
    inner = opened(it)
    found = [each for each in inner.operands() if _is_field(each, it.shape)] if inner else []
    return set(found).union(*map(_ancestors, found))


def _is_spread(it: Term) -> bool:
    return max(steps_of(it)) > 1 or _follows_spreading(it)


def _follows_spreading(it: Term) -> bool:
    """As a cast does that comes after a group's value has been repeated."""
    inner = opened(it)
    operands = [each for each in inner.operands() if each.shape] if inner else []
    return bool(operands) and all(each.parts and _is_spread(each) for each in operands)


def _leaves(weight: Term, is_leaf: Callable[[Term], bool]) -> list[Term]:
    return list(filter(is_leaf, in_order([weight], lambda it: not is_leaf(it))))


def _without_overlaps(weight: Term) -> tuple[Term, list[Term]]:
    """A field that follows from another, as `code & 7` does from `code`, is no field."""
    found: dict[Term, None] = {}
    first = set(_leaves(weight, lambda it: _is_field(it, weight.shape)))

    @functools.cache
    def visit(it: Term) -> Term:
        if _is_field(it, weight.shape):
            inner = opened(it)
            is_early_enough = max(steps_of(it)) > 1 or not _follows_spreading(it)
            if inner is None or (is_early_enough and not _ancestors(it) & first):
                found[it] = None
                return it
            it = inner
        return it.with_args([visit(each) if isinstance(each, Term) else each for each in it.args])

    return visit(weight), list(found)


def _sorted_by_group(weight: Term, fields: list[Term]) -> tuple[dict[Term, Term], Grouping | None]:
    """What stands for the run-time choices of a group, once the columns are sorted."""
    takes = [it for it in in_order(fields) if it.op == "take" and it.args[1].parts]
    groupings = {Grouping(it.args[1], it.args[0].shape[it.options[0]]) for it in takes}
    if not groupings:
        return {}, None
    grouping, depth = groupings.pop(), weight.shape[-1]
    if groupings or grouping.index.shape != (depth,) or depth % grouping.count:
        raise NoRepackError("what it looks up by data is no one group for each column")
    size = depth // grouping.count
    return {it: repeated(it.args[0], it.options[0], size) for it in takes}, grouping


def _without_kept_parts(
    weight: Term, fields: list[Term], parts: Sequence[Term]
) -> tuple[list[Term], list[Term]]:
    """A part is kept unless fields alone read it. Gives the fields that read no kept part too."""
    rest = set(in_order([weight], lambda it: it not in fields)) - set(fields)
    read = frozenset().union(*(it.parts for it in fields))
    kept = [it for it in parts if it in rest or not it.parts <= read]
    moved = [it for it in fields if not any(each.parts <= it.parts for each in kept)]
    return (fields, kept) if moved == fields else _without_kept_parts(weight, moved, parts)


def _is_laid_out_well(fields: Sequence[Field], taste: Taste) -> bool:
    """Each field has a part to itself, in which it lies along the weight's rows and columns."""
    terms = [each.term for each in fields]
    rows = math.prod(terms[0].shape[:-1])
    codes = [each for each in fields if max(each.steps) == 1]

    def crosses_rows(it: Term) -> bool:
        if it.op == "permute":
            return list(it.options) != sorted(it.options)
        return it.op == "cat" and math.prod(it.shape[: it.options[0]]) < rows

    return (
        len(codes) == 1
        and codes[0].width in (1, 2, 4, 6, 8)
        and (codes[0].width == 8 or all(not 1 < it.steps[-1] < taste.least_group for it in fields))
        and sum(len(it.parts) for it in terms) == len(terms) == len({it.parts for it in terms})
        and not any(map(crosses_rows, in_order(terms)))
    )


def _group_to_deal(fields: Sequence[Field], depth: int) -> int:
    """A longer one fills several vectors by itself."""
    least = min((it.steps[-1] for it in fields if it.steps[-1] > 1), default=0)
    return least if least in (16, 32) and depth % (32 * LANES) == 0 else 0


def _byte_count(parts: Sequence[Term]) -> int:
    return sum(math.prod(it.shape) * it.dtype.itemsize for it in parts)


def _derive(format: str, specs: Sequence[Spec], shape: tuple[int, ...], taste: Taste) -> Recipe:
    original = read_decode(format, specs, shape)
    weight, terms = _without_overlaps(original)
    replacements, grouping = _sorted_by_group(weight, terms)
    weight, terms = (
        substituted(weight, replacements),
        [substituted(it, replacements) for it in terms],
    )

    parts = part_terms(specs)
    terms, kept = _without_kept_parts(weight, terms, parts)
    if not terms:
        raise NoRepackError("its weights have no codes of their own, in fields of up to 8 bits")
    fields = [Field(it) for it in terms]
    words = words_for(fields, taste.widest_word)
    dealt = _group_to_deal(fields, shape[-1]) if taste.deals else 0
    if not grouping and not dealt and _is_laid_out_well(fields, taste):
        raise NoRepackError("its codes and scales lie apart and along its rows already")
    others = _leaves(weight, lambda it: it in terms or not it.is_pointwise)
    if grouping and any(
        it.shape == shape and it not in terms and steps_of(it)[-1] != shape[-1] for it in others
    ):
        raise NoRepackError("its columns cannot be sorted by their groups")

    layout = Layout(words, taste.runs[len(words[0].planes) > 1], dealt)
    while layout.run > 1 and shape[-1] % layout.columns_in_period():
        layout = Layout(words, layout.run // 2, dealt)
    if shape[-1] % layout.columns_in_period():
        raise NoRepackError(f"its columns are no multiple of {layout.columns_in_period()}")
    size = layout.byte_count() + _byte_count(kept) + 4 * shape[-1] * bool(grouping)
    if size > MOST_GROWTH * _byte_count(parts):
        raise NoRepackError(f"it would grow by {size / _byte_count(parts) - 1:.0%}")
    return Recipe(parts, original, weight, kept, layout, grouping)


@functools.lru_cache(1024)
def recipe_for(
    format: str, specs: tuple[Spec, ...], shape: tuple[int, ...], taste: Taste
) -> Recipe | str:
    """Or else why there is none."""
    try:
        with torch.device("cpu"):
            return _derive(format, specs, shape, taste)
    except NoRepackError as error:
        return str(error)
