"""Reductions, and attention."""

import functools
import math
import struct
from typing import Any

import torch

from fly_torch._frontend.translate.expr import (
    RULES,
    Expr,
    Tensor,
    apply,
    convert,
    dtype_of,
    normal_dim,
    require,
    reshape,
    rule,
    shape_of,
)

_MAX_BOUNDARIES = 256
_MAX_TOP, _MAX_CANDIDATES = 16, 1024
# Of equal values a GPU keeps the first, as we do. A CPU keeps any.
_TOPK_DEVICES = ("cuda",)


def _reduce(op: str, out: Any, source: Tensor, dim: Any = None, *_: object, **__: object) -> Expr:
    shape = shape_of(source)
    chosen = [dim] if isinstance(dim, int) else dim or range(len(shape))
    dims = sorted({normal_dim(source, each) for each in chosen}) if shape else []
    kept = [size for each, size in enumerate(shape) if each not in dims]
    return reshape(Expr(op, out.dtype, kept, [source], dims), out.shape)


RULES.update(
    {op: functools.partial(_reduce, op) for op in ("sum", "amin", "amax", "argmin", "argmax")}
)
RULES.update({f"{op}.default": functools.partial(_reduce, f"a{op}") for op in ("min", "max")})


def _extreme_and_position(op: str, outs: list[torch.Tensor], *args: Any) -> list[Expr]:
    return [_reduce(f"a{op}", outs[0], *args), _reduce(f"arg{op}", outs[1], *args)]


RULES.update({f"{op}.dim": functools.partial(_extreme_and_position, op) for op in ("min", "max")})


def _ranking_keys(source: Tensor) -> tuple[Expr, int]:
    """Integers in the order of some floats and then of their places, and the mask of a place."""
    shape, bits = shape_of(source), 8 * dtype_of(source).itemsize
    signed, wide = (getattr(torch, f"int{each}") for each in (bits, 2 * bits))
    stored = convert(Expr("bitcast", signed, shape, [source]), wide)
    flipped = apply("xor", stored, stored, 2 ** (bits - 1) - 1)
    ordered = apply("where", stored, Expr("lt", torch.bool, shape, [stored, 0]), flipped, stored)
    is_nan = Expr("isnan", torch.bool, shape, [source])
    ordered = apply("where", stored, is_nan, 2 ** (bits - 1) - 1, ordered)
    places = reshape(Expr("iota", wide, shape[-1:]), [*(1 for _ in shape[1:]), shape[-1]])
    last = 2**bits - 1
    earliness = apply("sub", places, last, places)
    return apply("add", stored, apply("mul", stored, ordered, 2**bits), earliness), last


@rule("topk.default")
def _topk(
    outs: list[torch.Tensor], source: Tensor, k: Any, dim: int = -1, largest: bool = True, *_: bool
) -> list[Expr]:
    """Each is the largest key below the one before."""
    shape = shape_of(source)
    require(outs[0].device.type in _TOPK_DEVICES, "eager breaks its ties in another way")
    require(
        largest and outs[0].is_floating_point() and outs[0].itemsize in (2, 4),
        "it is not of the largest floats",
    )
    require(shape and normal_dim(source, dim) == len(shape) - 1, "it is not of the last dimension")
    limits = (k, _MAX_TOP), (shape[-1], _MAX_CANDIDATES)
    require(
        all(isinstance(size, int) and 2 <= size <= most for size, most in limits),
        f"it is not of 2 to {_MAX_TOP} among at most {_MAX_CANDIDATES}",
    )
    keys, place_mask = _ranking_keys(source)
    column = Expr("", keys.dtype, [*shape[:-1], 1])
    tops = [_reduce("amax", column, keys, -1)]
    for _rank in range(k - 1):
        is_left = Expr("lt", torch.bool, shape, [keys, tops[-1]])
        left = apply("where", keys, is_left, keys, torch.iinfo(keys.dtype).min)
        tops.append(_reduce("amax", column, left, -1))
    found = Expr("cat", keys.dtype, outs[1].shape, tops, [len(shape) - 1])
    places = convert(apply("and", found, apply("not", found, found), place_mask), torch.int64)
    return [apply("gather", outs[0], source, places, options=[len(shape) - 1]), places]


def _counted(source: Tensor, dim: Any) -> tuple[list[int], int]:
    """The dimensions that a mean runs over, and the number of its terms."""
    shape = shape_of(source)
    dims = sorted({normal_dim(source, each) for each in dim or range(len(shape))}) if shape else []
    count = math.prod(shape[each] for each in dims)
    require(isinstance(count, int), "the number of its terms is known only at run time")
    return dims, int(count)


def _sum_over(terms: Tensor, dims: list[int], divisor: float) -> Expr:
    """Keeps the dimensions."""
    shape = [1 if dim in dims else size for dim, size in enumerate(shape_of(terms))]
    total = _reduce("sum", Expr("", dtype_of(terms), shape), terms, dims)
    return apply("div", total, total, float(divisor))


def _widened(source: Tensor, dtype: torch.dtype) -> Expr:
    require(dtype_of(source) == dtype, "it changes the dtype of its terms")
    return convert(source, torch.promote_types(dtype, torch.float32))


@rule("mean.dim")
def _mean(out: torch.Tensor, source: Tensor, dim: Any, *_: object, **__: object) -> Expr:
    mean = _sum_over(_widened(source, out.dtype), *_counted(source, dim))
    return reshape(convert(mean, out.dtype), out.shape)


@rule("var_mean.correction")
def _variance_and_mean(
    outs: list[torch.Tensor], source: Tensor, dim: Any = None, correction: Any = None, **_: object
) -> list[Expr]:
    dims, count = _counted(source, dim)
    require(isinstance(correction, int | float | None), "its correction is known only at run time")
    terms = _widened(source, outs[0].dtype)
    mean = _sum_over(terms, dims, count)
    distances = apply("sub", terms, terms, mean)
    freedom = max(count - (1 if correction is None else correction), 0)
    variance = _sum_over(apply("mul", terms, distances, distances), dims, freedom)
    return [reshape(convert(each, outs[0].dtype), outs[0].shape) for each in (variance, mean)]


@rule("_attend")
def _attention(
    out: torch.Tensor, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any
) -> Expr:
    *optional, scale = rest
    scores = [*out.shape[:3], shape_of(keys)[2]]
    given = {at: each for at, each in enumerate(optional) if each is not None}
    shapes = scores, scores, scores[:3]
    operands = [
        queries,
        keys,
        values,
        *(convert(it, dtype_of(it), shapes[at]) for at, it in given.items()),
    ]
    return Expr(
        "attention", out.dtype, out.shape, operands, list(given), data=struct.pack(">d", scale)
    )


@rule("any")
def _any(out: torch.Tensor, source: Tensor, dim: Any = None, *_: object) -> Expr:
    truth = convert(source, torch.bool)
    # To `any`, unlike to `sum`, an empty list means no dimension at all.
    if dim is None or isinstance(dim, int) or dim:
        truth = _reduce("amax", Expr("", torch.bool, out.shape), truth, dim)
    return convert(truth, out.dtype)


@rule("bucketize.Tensor")
def _bucketize(
    out: torch.Tensor, values: Tensor, boundaries: Tensor, *, right: bool = False, **_: object
) -> Expr:
    (count,) = shape_of(boundaries)
    require(count <= _MAX_BOUNDARIES, f"it has more than {_MAX_BOUNDARIES} boundaries")
    dtype = torch.promote_types(dtype_of(values), dtype_of(boundaries))
    shape = [*out.shape, count]
    pair = [convert(boundaries, dtype), reshape(convert(values, dtype), [*out.shape, 1])]
    # Spelled so that a NaN passes every boundary.
    passed = Expr(
        "not", torch.bool, shape, [Expr("gt" if right else "ge", torch.bool, shape, pair)]
    )
    return Expr("sum", out.dtype, out.shape, [passed], [out.ndim])
