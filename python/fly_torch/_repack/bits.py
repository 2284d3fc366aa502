"""Terms that only move stored bits. Such a term is a Boolean matrix times the parts' bits. If no
bit is lost, its transpose is its inverse: each op is undone in turn, as for a gradient."""

import enum
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fly_torch._formats.bits import INTEGER_OF_BYTES
from fly_torch._frontend.fakes import with_data
from fly_torch._repack.terms import (
    MOVES,
    NoRepackError,
    Term,
    evaluate,
    in_order,
    regrouped,
    span_of,
)

_MOST_COPIES = 64


class Bit(enum.Enum):
    ZERO = enum.auto()
    OWN = enum.auto()
    # As in a sign's extension.
    AS_BELOW = enum.auto()


Bits = tuple[Bit, ...]


def width_of(dtype: torch.dtype) -> int:
    return dtype.itemsize * 8


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGER_OF_BYTES[tensor.element_size()])


def _values_of(constant: Term) -> list[int]:
    with with_data(), torch.device("cpu"):
        return evaluate(constant, {}).flatten().tolist()


def numbers_in(arg: Term | int) -> set[int] | None:
    """All the values of a constant, and perhaps more."""
    if not isinstance(arg, Term):
        return {arg}
    return None if arg.parts else set(_values_of(arg.unmoved()))


def _one_of(cases: Sequence[Bits]) -> Bits:
    return tuple(same[0] if len(set(same)) == 1 else Bit.OWN for same in zip(*cases, strict=True))


def _masked(bits: Bits, mask: int) -> Bits:
    def kept(at: int, bit: Bit) -> Bit:
        is_cut_off = bit is Bit.AS_BELOW and not mask >> at - 1 & 1
        return Bit.ZERO if not mask >> at & 1 else Bit.OWN if is_cut_off else bit

    return tuple(kept(*each) for each in enumerate(bits))


def _extended(bits: Bits, dtype: torch.dtype, count: int) -> Bits:
    has_sign = dtype.is_signed and bits[-1] is not Bit.ZERO
    return *bits, *[Bit.AS_BELOW if has_sign else Bit.ZERO] * count


def _changed(it: Term, bits: Bits, number: int) -> Bits:
    width = len(bits)
    if it.op == "and":
        return _masked(bits, number)
    amount = number if 0 <= number < width else width
    if it.op == "shift_left":
        return (*[Bit.ZERO] * amount, *bits)[:width]
    lowest, *others = _extended(bits, it.dtype, amount)[amount:]
    return Bit.OWN if lowest is Bit.AS_BELOW else lowest, *others


def _joined(it: Term, left: Bits, right: Bits) -> Bits | None:
    zeros = [(a is Bit.ZERO) + (b is Bit.ZERO) for a, b in zip(left, right, strict=True)]
    # With shifts that differ by position, an `or` only seems to mix bits.
    if it.op != "or" and 0 in zeros:
        return None
    return tuple(Bit.ZERO if each == 2 else Bit.OWN for each in zeros)


@functools.lru_cache(1 << 14)
def bits_of(it: Term) -> Bits | None:
    """From the lowest on. None unless each is zero or a stored bit."""
    width = width_of(it.dtype)
    if not it.parts or it.dtype == torch.bool:
        return None
    if it.op == "part":
        return (Bit.OWN,) * width
    each = [bits_of(arg) if isinstance(arg, Term) else None for arg in it.args]
    if (first := each[0]) is None:
        return None
    if it.op in MOVES or it.op == "bitcast":
        return first
    if it.op == "regroup":
        return (Bit.OWN,) * width
    if it.op == "cat":
        return None if None in each else _one_of([bits for bits in each if bits])
    if it.op == "set_slice":
        return _one_of([first, each[1]]) if each[1] else None
    if not (it.is_integer and it.args[0].is_integer):
        return None
    if it.op == "cast":
        return _extended(first, it.args[0].dtype, width)[:width]
    if it.op in ("and", "shift_left", "shift_right") and (numbers := numbers_in(it.args[1])):
        return _one_of([_changed(it, first, number) for number in numbers])
    return _joined(it, first, each[1]) if it.op in ("or", "xor", "add") and each[1] else None


def shifted_down(bits: Tensor, amount: Tensor | int) -> Tensor:
    """With no copies of the sign."""
    if not bits.dtype.is_signed:
        return bits >> amount
    sign = torch.iinfo(bits.dtype).min
    if isinstance(amount, int):
        return bits >> amount & ~(sign >> amount << 1) if amount else bits
    return bits >> amount & ~(torch.full_like(amount, sign) >> amount << 1)


def _resized(bits: Tensor, dtype: torch.dtype) -> Tensor:
    wider = bits.to(INTEGER_OF_BYTES[dtype.itemsize])
    return (
        wider & (1 << width_of(bits.dtype)) - 1 if dtype.itemsize > bits.element_size() else wider
    )


def _merged_copies(bits: Tensor, shape: Sequence[int], are_alike: bool) -> Tensor:
    for dim, size in enumerate(shape):
        if size != bits.shape[dim]:
            if not are_alike and bits.shape[dim] > _MOST_COPIES:
                raise NoRepackError("it takes too many fields from one element")
            copies = [bits.narrow(dim, 0, 1)] if are_alike else bits.split(1, dim)
            bits = functools.reduce(operator.or_, copies)
    return bits


def _returned(it: Term, bits: Tensor, readers: list[list[int]]) -> Tensor:
    """Undoes a `take`, given the places that each element went to."""
    dim, depth = it.options[0], max(map(len, readers))
    padded = torch.cat([bits, torch.zeros_like(bits.narrow(dim, 0, 1))], dim)
    rounds = [[[*each, *[it.shape[dim]] * depth][at] for each in readers] for at in range(depth)]
    return functools.reduce(
        operator.or_, (padded.index_select(dim, torch.tensor(at)) for at in rounds)
    )


def _move_back(it: Term, bits: Tensor, are_alike: bool) -> Tensor:
    shape = it.args[0].shape
    if it.op == "reshape":
        return bits.reshape(shape)
    if it.op == "permute":
        return bits.permute([it.options.index(dim) for dim in range(len(shape))])
    if it.op == "flip":
        return bits.flip(it.options)
    if it.op == "expand":
        return _merged_copies(bits, shape, are_alike)
    if it.op == "take":
        return _returned(it, bits, _readers_of(it))
    dim = it.options[0]
    span = span_of(it, it.shape[dim])[-1]
    return bits.new_zeros(shape).slice_scatter(bits, dim, span.start, span.stop, span.step)


def _readers_of(take: Term) -> list[list[int]]:
    source, positions = take.args
    if positions.parts:
        raise NoRepackError("where it finds its codes depends on data")
    readers: list[list[int]] = [[] for _ in range(source.shape[take.options[0]])]
    for place, position in enumerate(_values_of(positions)):
        readers[position].append(place)
    return readers


def _undone(it: Term, bits: Tensor) -> Iterator[tuple[Term, Tensor]]:
    source = it.args[0]
    if it.op in MOVES:
        yield source, _move_back(it, bits, are_alike=False)
    elif it.op == "cat":
        sizes = [each.shape[it.options[0]] for each in it.args]
        yield from zip(it.args, bits.split(sizes, it.options[0]), strict=True)
    elif it.op == "set_slice":
        dim, piece = it.options[0], it.args[1]
        span = span_of(it, piece.shape[dim])
        yield piece, bits[span]
        where = span[-1].start, span[-1].stop, span[-1].step
        yield source, bits.slice_scatter(torch.zeros_like(bits[span]), dim, *where)
    elif it.op in ("regroup", "bitcast"):
        yield source, regrouped(bits, INTEGER_OF_BYTES[source.dtype.itemsize])
    elif it.op == "cast":
        yield source, _resized(bits, source.dtype)
    elif it.op in ("or", "xor", "add"):
        yield from ((each, bits) for each in it.args)
    else:
        number = it.args[1]
        number = evaluate(number, {}).to(bits.dtype) if isinstance(number, Term) else number
        undo = {"and": operator.and_, "shift_left": shifted_down, "shift_right": operator.lshift}
        yield source, undo[it.op](bits, number)


def _possible(it: Term, bits: Tensor) -> Tensor:
    mask = sum(1 << at for at, bit in enumerate(bits_of(it) or ()) if bit is not Bit.ZERO)
    top = 1 << width_of(bits.dtype) - 1
    if mask == 2 * top - 1:
        return bits
    return bits & ((mask ^ top) - top if bits.dtype.is_signed else mask)


def parts_behind(fields: dict[Term, Tensor]) -> dict[Term, Tensor]:
    """Takes each field's value, and gives each part that they read. Bits that none reads are 0."""
    pending: dict[Term, list[Tensor]] = defaultdict(list)
    for field, value in fields.items():
        source, bits = field, as_integers(value)
        while source.op in MOVES:
            source, bits = source.args[0], _move_back(source, bits, are_alike=True)
        pending[source].append(bits)
    parts = {}
    for it in reversed(in_order(list(pending))):
        if it in pending:
            bits = _possible(it, functools.reduce(operator.or_, pending.pop(it)))
            if it.op == "part":
                parts[it] = bits.view(it.dtype)
                continue
            for source, piece in _undone(it, bits):
                pending[source].append(piece)
    return parts
