"""The repacked tensors. Each runs along the weight's rows and columns.

The fields that differ for every weight are joined into one code, which lies in planes of 8, 4, 2
and 1 bits. Those that a group shares get whole bytes where they need over half of one, and those of
like groups share words, so that one read brings them all."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._formats.bits import INTEGER_OF_BYTES
from fly_torch._repack.bits import Bit, as_integers, bits_of, shifted_down, width_of
from fly_torch._repack.groups import steps_of
from fly_torch._repack.terms import NoRepackError, Term

# The lanes of a vector of integer sums, and the terms that one step adds to each.
LANES, TERMS = 8, 4


class Taste(NamedTuple):
    """What a kind of device reads best."""

    # As `Layout.run`, for a code of one plane and of several.
    runs: tuple[int, int]
    # The bits of a word that fields of a group share.
    widest_word: int
    # In a smaller group, codes that lie side by side are slow to take apart.
    least_group: int
    # Whether short groups are better off taking turns, as `Layout.dealt` has it.
    deals: bool = False


def _or(pieces: Iterator[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, pieces)


def _low(bits: Tensor, start: int, count: int) -> Tensor:
    if start + count == width_of(bits.dtype):
        return shifted_down(bits, start)
    return (bits >> start if start else bits) & (1 << count) - 1


def _raised(bits: Tensor, dtype: torch.dtype, count: int, start: int) -> Tensor:
    """The lowest `count` bits, from `start` on."""
    value = bits.to(dtype)
    if bits.dtype.is_signed and width_of(bits.dtype) == count < width_of(dtype):
        value = value & (1 << count) - 1
    return value << start if start else value


class Field:
    def __init__(self, term: Term) -> None:
        self.term, self.steps = term, steps_of(term)
        bits = bits_of(term) or ()
        # The bits below these hold all that it knows, and the highest of them is then a sign.
        self._below = len(bits)
        while bits[self._below - 1] is Bit.AS_BELOW:
            self._below -= 1
        is_stored = [bit is not Bit.ZERO for bit in bits[: self._below]]
        runs = [list(run) for own, run in groupby(range(self._below), is_stored.__getitem__) if own]
        self._runs = [(run[0], len(run)) for run in runs]
        self.width = sum(is_stored)

    def put(self, value: Tensor, dtype: torch.dtype, at: int) -> Iterator[Tensor]:
        for start, count in self._runs:
            yield _raised(_low(as_integers(value), start, count), dtype, count, at)
            at += count

    def get(self, word: Tensor, at: int) -> Tensor:
        own = self.term.dtype
        spare = width_of(own) - self._below
        dtype = torch.int8 if spare and own.itemsize == 1 else INTEGER_OF_BYTES[own.itemsize]
        pieces = []
        for start, count in self._runs:
            pieces.append(_raised(_low(word, at, count), dtype, count, start + spare))
            at += count
        return (_or(iter(pieces)) >> spare if spare else _or(iter(pieces))).view(own)


@dataclass(frozen=True)
class Word:
    """Fields of the same steps, with the bit at which each starts."""

    fields: Sequence[tuple[Field, int]]
    width: int

    @property
    def steps(self) -> tuple[int, ...]:
        return self.fields[0][0].steps

    @property
    def is_code(self) -> bool:
        return max(self.steps) == 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(operator.floordiv, self.fields[0][0].term.shape, self.steps))

    @property
    def planes(self) -> list[int]:
        return [1 << at for at in reversed(range(7)) if self.width >> at & 1]

    def join(self, values: dict[Term, Tensor]) -> Tensor:
        dtype = INTEGER_OF_BYTES[-(-self.width // 8)]
        firsts = tuple(slice(None, None, step) for step in self.steps)
        return _or(
            piece
            for field, at in self.fields
            for piece in field.put(values[field.term][firsts], dtype, at)
        )

    def split(self, word: Tensor) -> dict[Term, Tensor]:
        whole = self.fields[0][0].term.shape
        apart = [size for each in self.shape for size in (each, 1)]
        together = [size for pair in zip(self.shape, self.steps, strict=True) for size in pair]
        return {
            field.term: field.get(word, at).reshape(apart).expand(together).reshape(whole)
            for field, at in self.fields
        }


def _slot_of(field: Field) -> int:
    return 1 << (field.width - 1).bit_length()


def words_for(fields: Sequence[Field], widest: int) -> list[Word]:
    """The code comes first."""
    alike: dict[tuple[int, ...], list[Field]] = defaultdict(list)
    # A sign then lies above its magnitude, as chips' own small floats have it.
    for field in sorted(fields, key=lambda it: -it.width):
        alike[field.steps].append(field)
    own = alike.pop((1,) * len(fields[0].steps), [])
    starts = [sum(it.width for it in own[:at]) for at in range(len(own) + 1)]
    if not 0 < starts[-1] <= 8:
        raise NoRepackError("its weights have no codes of their own, in fields of up to 8 bits")
    words = [Word(list(zip(own, starts, strict=False)), starts[-1])]
    for rest in alike.values():
        while rest:
            wanted = -(-sum(map(_slot_of, rest)) // 8) * 8
            width = max(min(1 << wanted.bit_length() - 1, widest), _slot_of(rest[0]))
            placed, at = [], 0
            while rest and at < width:
                placed.append((rest[0], at))
                at += _slot_of(rest.pop(0))
            words.append(Word(placed, width))
    return words


@dataclass(frozen=True)
class Layout:
    words: Sequence[Word]
    # In each run of so many bytes of a plane, the lowest fields of all come first, then the next.
    run: int
    # Unless 0, groups of so many codes take turns, so that each has a lane of the sums to itself.
    dealt: int = 0

    def byte_count(self) -> int:
        return sum(math.prod(it.shape) * it.width // 8 for it in self.words)

    def columns_in_period(self) -> int:
        return self.run * 8 // min(self.words[0].planes)

    def _swapped(self, code: Tensor, outer: int, inner: int) -> Tensor:
        if not self.dealt:
            return code
        return torch.unflatten(code, -1, (-1, outer, inner, TERMS)).transpose(-3, -2).flatten(-4)

    def store(self, code: Tensor, *others: Tensor) -> list[Tensor]:
        code, planes, start = self._swapped(code, LANES, self.dealt // TERMS), [], 0
        for bits in self.words[0].planes:
            runs = _low(code, start, bits).unflatten(-1, (-1, 8 // bits, self.run)).unbind(-2)
            planes.append(_or(run << at * bits for at, run in enumerate(runs)).flatten(-2))
            start += bits
        return [*planes, *others]

    def load(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A tensor for each word."""
        pieces, start = [], 0
        for bits, plane in zip(self.words[0].planes, tensors, strict=False):
            runs = plane.unflatten(-1, (-1, self.run))
            codes = torch.stack([_low(runs, at, bits) for at in range(0, 8, bits)], -2).flatten(-3)
            pieces.append(codes << start if start else codes)
            start += bits
        code = self._swapped(_or(iter(pieces)), self.dealt // TERMS, LANES)
        return [code, *tensors[len(pieces) :]]

    def tensor_count(self) -> int:
        return len(self.words[0].planes) + len(self.words) - 1
