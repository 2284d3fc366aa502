"""Matrix products."""

from typing import Any

import torch

from fly_torch._frontend.sizes import known_equal
from fly_torch._frontend.translate.expr import (
    Expr,
    Tensor,
    apply,
    convert,
    dtype_of,
    require,
    reshape,
    rule,
    shape_of,
)

# `ScalingType.TensorWise` and `RowWise`.
_OUTER_SCALINGS = ([0], [1])


@rule("mm.default", "bmm.default")
def _product(out: Any, left: Tensor, right: Tensor, *bias: Tensor) -> Expr:
    require(dtype_of(left) == dtype_of(right) == out.dtype, "its matrices differ in dtype")
    return apply("product", out, left, right, *bias)


@rule("addmm.default")
def _product_and_bias(out: torch.Tensor, bias: Tensor, *matrices: Tensor, **factors: Any) -> Any:
    require(all(each == 1 for each in factors.values()), "it has an `alpha` or a `beta`")
    return _product(out, *matrices, bias)


@rule("_grouped_mm")
def _grouped_product(
    out: torch.Tensor,
    x: Tensor,
    weights: Tensor,
    offs: Any = None,
    bias: Any = None,
    *_: object,
    **__: object,
) -> Expr:
    """A product for each row, with the matrix of its group. Rows past the last group take that."""
    require(bias is None and len(shape_of(weights)) == 3, "it has a bias, or no stack of weights")
    if offs is None:
        batched: Expr = _product(out, x, weights)
        return batched
    (rows, depth), (groups, _depth, columns) = shape_of(x), shape_of(weights)
    require(isinstance(groups, int), "the number of its groups is known only at run time")
    positions = reshape(Expr("iota", torch.int64, [rows]), [rows, 1])
    ended = Expr("le", torch.bool, [rows, groups], [convert(offs, torch.int64), positions])
    count = Expr("sum", torch.int64, [rows], [ended], [1])
    index = apply("clamp_max", count, count, int(groups) - 1)
    own = Expr("index", dtype_of(weights), [rows, depth, columns], [weights, index], [0, 0, 0])
    result = _product(Expr("", out.dtype, [rows, 1, columns]), reshape(x, [rows, 1, depth]), own)
    return reshape(result, out.shape)


@rule("_narrow_product", "_int_mm")
def _narrow_product(out: Any, left: Tensor, right: Tensor) -> Expr:
    is_exact = all(dtype_of(each) in (torch.int8, torch.uint8) for each in (left, right))
    require(is_exact or out.dtype == torch.float32, "its matrices are not of 8 bits")
    return apply("product", out, left, right, options=[True])


@rule("_scaled_mm")
def _scaled_product(
    out: torch.Tensor,
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Any = None,
    scale_result: Any = None,
    *_: object,
    **__: object,
) -> Expr:
    """Scales for blocks lie in an order that differs between chips, so those are the vendor's."""
    require(scale_result is None and out.dtype.itemsize > 1, "it quantises its result")
    is_float8 = all(str(dtype_of(each)).startswith("torch.float8") for each in (left, right))
    require(is_float8, "its matrices are not of 8-bit floats")
    # Each of them is a bfloat16 too.
    operands = [convert(each, torch.bfloat16) for each in (left, right)]
    result: Expr = _narrow_product(Expr("", torch.float32, out.shape), *operands)
    for scale, shared in ((scale_a, -1), (scale_b, -2)):
        sizes = shape_of(scale)
        is_outer = all(map(_is_one, sizes)) or (len(sizes) == 2 and _is_one(sizes[shared]))
        require(dtype_of(scale) == torch.float32 and is_outer, "it has scales for blocks")
        result = apply("mul", result, result, scale if len(sizes) == 2 else reshape(scale, []))
    if bias is not None:
        result = apply("add", result, result, convert(bias, torch.float32))
    return convert(result, out.dtype)


def _is_one(size: Any) -> bool:
    return known_equal(size, 1)


@rule("_scaled_mm_v2")
def _scaled_product_by_recipes(
    out: torch.Tensor, left: Tensor, right: Tensor, *rest: Any, **named: Any
) -> Any:
    scales_a, recipe_a, _, scales_b, recipe_b, _, bias, _, *optional = rest
    require(recipe_a in _OUTER_SCALINGS and recipe_b in _OUTER_SCALINGS, "it has scales for blocks")
    summed = optional[0] if optional else named.get("contraction_dim")
    require(not summed, "it names the dimensions that it sums over")
    return _scaled_product(out, left, right, scales_a[0], scales_b[0], bias)
