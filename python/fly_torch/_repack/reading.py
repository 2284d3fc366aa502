"""Reads a decode as terms, in a normal form: arithmetic on tensors of the weight's shape, over
fields. A field only moves stored bits, as a code or a group's scale does.

`(stack([lo(p).float(), hi(p).float()], -1) * s[..., None]).flatten(-2)` thus becomes
`flatten(stack([lo(p), hi(p)])).float() * flatten(expand(s))`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fly_torch import _formats
from fly_torch._frontend.bodies import trace_body
from fly_torch._frontend.direct_ops import Body
from fly_torch._frontend.fakes import Spec
from fly_torch._frontend.sizes import UnsupportedError
from fly_torch._frontend.translate import Translator
from fly_torch._frontend.translate.expr import REDUCTIONS, Expr, value_of
from fly_torch._repack.bits import bits_of, numbers_in
from fly_torch._repack.terms import MOVES, NoRepackError, Term, term

_MOST_PLANES = 8
_ON_BITS = ("and", "or", "xor", "add", "mul", "div_floor", "remainder", "shift_left", "shift_right")


def _is_arithmetic(it: Term) -> bool:
    return it.is_pointwise and bool(it.parts and it.shape) and bits_of(it) is None


def _move(
    op: str, source: Term, shape: Sequence[int], *options: int, by: Sequence[Term] = ()
) -> Term:
    if tuple(shape) == source.shape and op in ("reshape", "expand", "slice"):
        return source
    if op == "reshape" and source.op == "reshape":
        return _move(op, source.args[0], shape)
    return _sunk(term(op, source.dtype, shape, (source, *by), options))


@functools.lru_cache(1 << 14)
def _sunk(move: Term) -> Term:
    source: Term = move.args[0]
    if not _is_arithmetic(source):
        return move
    return source.map_elements(
        lambda it: _move(move.op, it, move.shape, *move.options, by=move.args[1:]), move.shape
    )


def opened(field: Term) -> Term | None:
    """The field with its last op on bits as arithmetic, over the fields that this reads."""
    if field.op not in MOVES:
        return field if field.is_pointwise and field.shape else None
    inner = opened(field.args[0])
    return inner and inner.map_elements(
        lambda it: _move(field.op, it, field.shape, *field.options, by=field.args[1:]), field.shape
    )


def repeated(source: Term, dim: int, count: int, whole: bool = False) -> Term:
    """Each element along the dimension so many times; or else the `whole` of it."""
    before, (size, *after) = source.shape[:dim], source.shape[dim:]
    apart, together = ((1, size), (count, size)) if whole else ((size, 1), (size, count))
    spread = _move(
        "expand", _move("reshape", source, (*before, *apart, *after)), (*before, *together, *after)
    )
    return _move("reshape", spread, (*before, size * count, *after))


def _broadcast(source: Term, shape: Sequence[int]) -> Term:
    padded = _move("reshape", source, (*[1] * (len(shape) - len(source.shape)), *source.shape))
    return _move("expand", padded, shape)


def _cast(source: Term, dtype: torch.dtype) -> Term:
    return source if source.dtype == dtype else term("cast", dtype, source.shape, [source])


def _as_bit_op(op: str, dtype: torch.dtype, left: Any, right: Any) -> tuple[str, list[Any]]:
    """Spells integer arithmetic by a power of two as what it does to bits."""
    if op in ("and", "mul") and not (isinstance(left, Term) and left.parts):
        left, right = right, left
    if isinstance(right, Term) and not right.shape and (numbers := numbers_in(right)):
        (right,) = numbers
    if isinstance(right, int) and 0 < right <= torch.iinfo(dtype).max and right & right - 1 == 0:
        power = right.bit_length() - 1
        as_bits = {"mul": ("shift_left", power), "div_floor": ("shift_right", power)}
        op, right = (as_bits | {"remainder": ("and", right - 1)}).get(op, (op, right))
    return op, [_cast(it, dtype) if isinstance(it, Term) else it for it in (left, right)]


def _pointwise(op: str, dtype: torch.dtype, shape: Sequence[int], args: Sequence[Any]) -> Term:
    if op in _ON_BITS and not dtype.is_floating_point and dtype != torch.bool:
        op, args = _as_bit_op(op, dtype, *args)
    return term(op, dtype, shape, args).map_elements(lambda it: _broadcast(it, shape), shape)


def _cat(pieces: Sequence[Term], dim: int) -> Term:
    """Of the same arithmetic in each piece, it joins the operands instead."""
    first = pieces[0]
    if len(set(pieces)) == 1:
        return repeated(first, dim, len(pieces), whole=True)
    shape = (*first.shape[:dim], sum(it.shape[dim] for it in pieces), *first.shape[dim + 1 :])

    def outline(it: Term) -> Term:
        return it.map_elements(lambda each: term("stored", each.dtype, (1,)), ())

    if not all(map(_is_arithmetic, pieces)) or len(set(map(outline, pieces))) > 1:
        return term("cat", first.dtype, shape, pieces, [dim])
    args = [
        _cat([it.args[at] for it in pieces], dim) if first.follows_elements(at) else arg
        for at, arg in enumerate(first.args)
    ]
    return term(first.op, first.dtype, shape, args, first.options)


def _interleaved(last: Term) -> Term:
    """Writes to slices that between them fill a dimension are a `cat` or a `stack`."""
    (dim, _, step), written = last.options, last
    pieces: dict[int, Term] = {}
    while written.op == "set_slice" and written.options[::2] == (dim, step):
        pieces.setdefault(written.options[1], written.args[1])
        written = written.args[0]
    starts, ordered = zip(*sorted(pieces.items()), strict=True)
    lengths = [it.shape[dim] for it in ordered]
    if sum(lengths) != last.shape[dim]:
        return last
    if step == 1:
        return _cat(ordered, dim) if starts == (0, *itertools.accumulate(lengths[:-1])) else last
    if starts != tuple(range(step)) or len(set(lengths)) > 1:
        return last
    apart = (*last.shape[:dim], lengths[0], 1, *last.shape[dim + 1 :])
    return _move(
        "reshape", _cat([_move("reshape", it, apart) for it in ordered], dim + 1), last.shape
    )


def _sum(expr: Expr, source: Term) -> Term:
    """Of a few planes of integers."""
    dim = expr.options[0] if len(expr.options) == 1 else None
    if expr.op != "sum" or dim is None or source.shape[dim] > _MOST_PLANES or not source.is_integer:
        raise NoRepackError(f"its decode has a {expr.op}")
    one = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
    shape = tuple(map(int, expr.shape))
    planes = [
        _move("reshape", _move("slice", source, one, dim, at, 1), shape)
        for at in range(source.shape[dim])
    ]
    add = functools.partial(_pointwise, "add", expr.dtype, shape)
    return functools.reduce(lambda *pair: add(pair), (_cast(it, expr.dtype) for it in planes))


def _gather(source: Term, dim: int, positions: Term) -> Term:
    line, others = positions, [*positions.shape[:dim], *positions.shape[dim + 1 :]]
    while line.op in ("expand", "reshape") and line.shape != (positions.shape[dim],):
        if line.op == "reshape" and math.prod(line.shape) != line.shape[dim - len(positions.shape)]:
            break
        line = line.args[0]
    if line.shape == (positions.shape[dim],) and others == [
        *source.shape[:dim],
        *source.shape[dim + 1 :],
    ]:
        return _move("take", source, positions.shape, dim, by=[line])
    return term("gather", source.dtype, positions.shape, [source, positions], [dim])


def _index(expr: Expr, source: Term, *positions: Term) -> Term:
    if len(positions) > 1:
        raise NoRepackError("its decode indexes a table in several dimensions")
    (at,), dim = positions, expr.options[2]
    if len(source.shape) == 1 and at.parts:
        return term("lookup", source.dtype, at.shape, [source, at])
    line = _move("reshape", at, [math.prod(at.shape)])
    shape = (*source.shape[:dim], *line.shape, *source.shape[dim + 1 :])
    return _move("reshape", _move("take", source, shape, dim, by=[line]), expr.shape)  # type: ignore[arg-type]


def _spelled(expr: Expr, args: list[Any]) -> Term:
    op, dtype = expr.op, expr.dtype
    shape, options = [int(it) for it in expr.shape], [*expr.options, *map(int, expr.sizes)]
    if op == "constant":
        values = torch.frombuffer(bytearray(expr.data), dtype=dtype).tolist()
        return term(op, dtype, shape, (), values)
    if op == "convert":
        (source,) = args
        is_number = not isinstance(source, Term)
        source = term("constant", dtype, (), (), args) if is_number else _cast(source, dtype)
        return _broadcast(source, shape)
    if op in MOVES:
        return _move(op, args[0], shape, *options)
    if op == "bitcast" and dtype.itemsize != args[0].dtype.itemsize:
        return term("regroup", dtype, shape, args)
    if op == "cat":
        return _cat([it for it in args if math.prod(it.shape)], options[0])
    if op == "repeat":
        result = _move(
            "reshape", args[0], [*[1] * (len(shape) - len(args[0].shape)), *args[0].shape]
        )
        for dim, size in enumerate(shape):
            result = repeated(result, dim, size // result.shape[dim], whole=True)
        return result
    if op == "set_slice":
        return _interleaved(term(op, dtype, shape, args, options))
    if op == "empty":
        return _broadcast(term("constant", dtype, (), (), [0]), shape)
    if op == "iota":
        return term(op, dtype, shape, args, options)
    if op == "gather":
        return _gather(args[0], options[0], args[1])
    if op == "index":
        return _index(expr, *args)
    if op in REDUCTIONS:
        return _sum(expr, args[0])
    if op in ("unfold", "put"):
        raise NoRepackError(f"its decode has the op {op}")
    return _pointwise(op, dtype, shape, args)


def _decode(format: str, shape: tuple[int, ...], *parts: Tensor) -> list[Tensor]:
    return [_formats.decode(format, parts, shape)]


def part_terms(specs: Sequence[Spec]) -> list[Term]:
    return [term("part", dtype, shape, (), [at]) for at, (dtype, shape) in enumerate(specs)]


def read_decode(format: str, specs: Sequence[Spec], shape: tuple[int, ...]) -> Term:
    examples = [each.empty("meta") for each in specs]
    graph = trace_body(Body(_decode, (format, shape)), examples).module.graph
    known = dict(zip(graph.find_nodes(op="placeholder"), part_terms(specs), strict=True))
    translator = Translator(graph)

    def read(source: Any) -> Any:
        if isinstance(source, Expr):
            return _spelled(source, [read(each) for each in source.args])
        if not isinstance(value_of(source), Tensor):
            return value_of(source)
        if source not in known:
            known[source] = read(translator.translate(source))
        return known[source]

    (result,) = graph.output_node().all_input_nodes
    try:
        return read(result)  # type: ignore[no-any-return]
    except UnsupportedError as error:
        raise NoRepackError(f"the compiler cannot take its decode, as {error}") from None
