"""Reductions and matrix products."""

import functools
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


@rule("mm.default", "bmm.default")
def _product(out: torch.Tensor, left: Tensor, right: Tensor, *bias: Tensor) -> Expr:
    require(dtype_of(left) == dtype_of(right) == out.dtype, "its matrices differ in dtype")
    return apply("product", out, left, right, *bias)


@rule("addmm.default")
def _product_and_bias(out: torch.Tensor, bias: Tensor, *matrices: Tensor, **factors: Any) -> Any:
    require(all(each == 1 for each in factors.values()), "it has an `alpha` or a `beta`")
    return _product(out, *matrices, bias)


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
