"""Elementwise ops. Promotion, rounding and signs are the compiler's business, not this file's."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fly_torch._frontend.translate.expr import (
    RULES,
    Expr,
    Operand,
    Tensor,
    apply,
    convert,
    dtype_of,
    is_tensor,
    require,
    rule,
)

_SAME_NAME = """mul neg abs sign reciprocal floor ceil trunc remainder fmod minimum maximum
    clamp_min clamp_max eq ne lt le gt ge isnan isinf signbit copysign
    exp exp2 expm1 log log2 log1p sigmoid tanh erf sin cos sqrt rsqrt""".split()  # noqa: SIM905
_DIRECT = {
    **{name: name for name in _SAME_NAME},
    "round.default": "round",
    "where.self": "where",
    "true_divide": "div",
    "floor_divide": "div_floor",
    "bitwise_not": "not",
    **{name: op for op in ("and", "or", "xor") for name in (f"bitwise_{op}", f"__{op}__")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "shift_left"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "shift_right"),
}
RULES.update({name: functools.partial(apply, op) for name, op in _DIRECT.items()})


def _logical(op: str, out: torch.Tensor, *operands: Tensor) -> Expr:
    return apply(op, out, *(convert(operand, torch.bool) for operand in operands))


RULES.update(
    {f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor", "not")}
)


def _add_or_sub(op: str, out: torch.Tensor, left: Operand, right: Operand, alpha: Any = 1) -> Expr:
    plain = apply(op, out, left, right)
    if alpha == 1:
        return plain
    require(not out.is_floating_point(), "eager may fuse `alpha` into one rounding")
    require(out.dtype != torch.bool, "`alpha` has no meaning for bools")
    # The plain op stays in the sum, so that its operands' promotion is still checked.
    term = convert(right, out.dtype, out.shape)
    return apply(op, out, plain, apply("sub", out, apply("mul", out, term, alpha), term))


RULES.update({op: functools.partial(_add_or_sub, op) for op in ("add", "sub")})


@rule("div")
def _div(
    out: torch.Tensor, left: Operand, right: Operand, rounding_mode: str | None = None
) -> Expr:
    return apply(f"div_{rounding_mode}" if rounding_mode else "div", out, left, right)


@rule("relu")
def _relu(out: torch.Tensor, source: Tensor) -> Expr:
    return apply("clamp_min", out, source, 0)


# Eager computes these powers of floats as other functions, and multiplies out the smallest.
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


@rule("pow")
def _pow(out: torch.Tensor, base: Operand, exponent: Operand) -> Expr:
    if not is_tensor(base) and base == 2:
        return apply("exp2", out, convert(exponent, out.dtype))
    constant = exponent if isinstance(exponent, int | float) else None
    if not out.is_floating_point():
        require(constant in range(64), "its exponent is no constant from 0 to 63")
    elif constant in _POWERS:
        return apply(_POWERS[constant], out, base)
    elif constant not in (0, 1, 2) and (constant != 3 or out.element_size() < 4):
        return apply("pow", out, base, exponent)
    result: Operand = 1
    for _ in range(int(constant or 0)):
        result = apply("mul", out, convert(base, out.dtype), result)
    return convert(result, out.dtype, out.shape)


@rule("ldexp")
def _ldexp(out: torch.Tensor, value: Tensor, exponent: Tensor) -> Expr:
    if dtype_of(value).is_floating_point and not dtype_of(exponent).is_floating_point:
        return apply("ldexp", out, value, exponent)
    dtype = dtype_of(exponent) if dtype_of(exponent).is_floating_point else out.dtype
    power = convert(exponent, dtype)
    return apply("mul", out, value, apply("exp2", power, power))


@rule("frexp")
def _frexp(outs: list[torch.Tensor], source: Tensor) -> list[Expr]:
    exponent = apply("exponent", outs[1], source)
    return [apply("ldexp", outs[0], source, apply("neg", exponent, exponent)), exponent]


@functools.cache
def _eager_has_revised(dtype: torch.dtype) -> bool:
    """Releases after 2.11 convert to two 8-bit floats differently (backend/Import/Float8.h)."""
    probes = {torch.float8_e4m3fn: (1e4, 0x7E), torch.float8_e8m0fnu: (1.25 * 2.0**-127, 0)}
    if dtype not in probes:
        return False
    value, code = probes[dtype]
    with unset_fake_temporarily():
        converted = torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype)
        return converted.view(torch.uint8).item() == code


@rule("convert_element_type", "clone", "expand")
def _convert(out: torch.Tensor, source: Operand, *_: object, **__: object) -> Expr:
    return apply("convert", out, source, options=[1] if _eager_has_revised(out.dtype) else [])


@rule("copy")
def _copy(out: torch.Tensor, _destination: Tensor, source: Tensor, *_: object) -> Expr:
    return _convert(out, source)  # type: ignore[no-any-return]
