"""A decode as a graph of few kinds of op, which can be rewritten and then run."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Each gives some of its first argument's elements, whatever their values. A `take` has its
# positions as a second.
MOVES = frozenset({"reshape", "permute", "expand", "slice", "flip", "take"})
_SOURCES = frozenset({"part", "stored", "constant", "iota"})
_STRUCTURES = frozenset({"cat", "regroup", "set_slice", "gather"})


class NoRepackError(Exception):
    """Its text ends the sentence "The layer stays as it is, because ..."."""


@dataclass(frozen=True, eq=False)
class Term:
    """Equal ones are the same object. `args` are terms or numbers."""

    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    args: tuple[Any, ...]
    options: tuple[Any, ...]
    # The positions of the parts that it depends on.
    parts: frozenset[int]

    @property
    def is_pointwise(self) -> bool:
        return self.op not in MOVES | _SOURCES | _STRUCTURES

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point and self.dtype != torch.bool

    def operands(self) -> list["Term"]:
        return [each for each in self.args if isinstance(each, Term)]

    def with_args(self, args: Sequence[Any]) -> "Term":
        return term(self.op, self.dtype, self.shape, args, self.options)

    def moving(self, source: "Term") -> "Term":
        """This move, of another tensor."""
        return term(self.op, source.dtype, self.shape, (source, *self.args[1:]), self.options)

    def unmoved(self) -> "Term":
        return self.args[0].unmoved() if self.op in MOVES else self

    def map_elements(self, change: Callable[["Term"], "Term"], shape: Sequence[int]) -> "Term":
        """Of a pointwise op. A table, and a tensor of no dimensions, stay as they are."""
        args = [
            change(each) if self.follows_elements(at) else each for at, each in enumerate(self.args)
        ]
        return term(self.op, self.dtype, shape, args, self.options)

    def follows_elements(self, position: int) -> bool:
        arg = self.args[position]
        return isinstance(arg, Term) and bool(arg.shape) and (self.op, position) != ("lookup", 0)


_known: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def term(
    op: str,
    dtype: torch.dtype,
    shape: Sequence[int],
    args: Sequence[Any] = (),
    options: Sequence[Any] = (),
) -> Term:
    # By their text, 0.0 and -0.0 differ and NaNs are equal.
    key = op, dtype, tuple(shape), *(it if isinstance(it, Term) else repr(it) for it in args)
    read = [it.parts for it in args if isinstance(it, Term)]
    parts = frozenset(options if op == "part" else ()).union(*read)
    made = Term(op, dtype, tuple(shape), tuple(args), tuple(options), parts)
    return _known.setdefault((key, repr(made.options)), made)


def in_order(roots: Sequence[Term], opens: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Each term once, after its operands."""
    seen: dict[Term, None] = {}

    def visit(each: Term) -> None:
        if each not in seen:
            for operand in each.operands() if opens(each) else ():
                visit(operand)
            seen[each] = None

    for root in roots:
        visit(root)
    return list(seen)


def substituted(root: Term, replacements: dict[Term, Term]) -> Term:
    done = dict(replacements)
    for each in in_order([root], lambda it: it not in replacements):
        if each not in done:
            args = [done[it] if isinstance(it, Term) else it for it in each.args]
            done[each] = each.with_args(args)
    return done[root]


def text_of(root: Term) -> Iterator[str]:
    numbers = {each: at for at, each in enumerate(in_order([root]))}
    for each in numbers:
        args = [f"%{numbers[it]}" if isinstance(it, Term) else it for it in each.args]
        yield f"{each.op} {each.dtype} {each.shape} {args} {each.options}"


def span_of(piece: Term, length: int) -> tuple[slice, ...]:
    """The index of a slice, or of where a `set_slice` writes."""
    dim, start, step = piece.options
    return *[slice(None)] * dim, slice(start, start + (length - 1) * step + 1, step)


def regrouped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`contiguous` would leave a dimension of one element with a stride that `view` refuses."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _set_slice(it: Term, base: Tensor, piece: Tensor) -> Tensor:
    span = span_of(it, piece.shape[it.options[0]])[-1]
    return base.slice_scatter(piece, it.options[0], span.start, span.stop, span.step)


_RULES: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda it, x: x.reshape(it.shape),
    "permute": lambda it, x: x.permute(it.options),
    "expand": lambda it, x: x.expand(it.shape),
    "slice": lambda it, x: x[span_of(it, it.shape[it.options[0]])],
    "flip": lambda it, x: x.flip(it.options),
    "take": lambda it, x, at: x[(*[slice(None)] * it.options[0], at)],
    "cat": lambda it, *pieces: torch.cat(pieces, it.options[0]),
    "regroup": lambda it, x: regrouped(x, it.dtype),
    "set_slice": _set_slice,
    "gather": lambda it, x, at: x.gather(it.options[0], at),
    "lookup": lambda _, table, at: table[at],
    "cast": lambda it, x: x.to(it.dtype),
    "bitcast": lambda it, x: x.view(it.dtype),
    "div_floor": lambda _, a, b: torch.div(a, b, rounding_mode="floor"),
    "div_trunc": lambda _, a, b: torch.div(a, b, rounding_mode="trunc"),
    "exponent": lambda _, x: torch.frexp(x).exponent,
    "shift_left": lambda _, a, b: torch.bitwise_left_shift(a, b),
    "shift_right": lambda _, a, b: torch.bitwise_right_shift(a, b),
}


def _run(it: Term, args: Sequence[Any]) -> Tensor:
    if it.op == "constant":
        return torch.tensor(it.options, dtype=it.dtype).view(it.shape)
    if it.op == "iota":
        return torch.arange(math.prod(it.shape), dtype=it.dtype)
    if it.op in _RULES:
        return _RULES[it.op](it, *args)
    name = f"bitwise_{it.op}" if it.op in ("and", "or", "xor", "not") else it.op
    result: Tensor = getattr(torch, name)(*args)
    return result


def evaluate(root: Term, values: dict[Term, Tensor]) -> Tensor:
    """`values` has the parts at least, and gets all that is worked out."""
    for each in in_order([root], lambda it: it not in values):
        if each not in values:
            args = [values[it] if isinstance(it, Term) else it for it in each.args]
            values[each] = _run(each, args)
    return values[root]
