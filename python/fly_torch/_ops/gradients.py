"""The products' gradients. They save the packed parts, and decode again."""

from typing import Any

import torch
from torch import Tensor

ops = torch.ops.fly


def _save(ctx: Any, x: Tensor, parts: list[Tensor], format: str, ids: Any, shape: Any) -> None:
    ctx.save_for_backward(ids, *parts)
    ctx.format, ctx.shape, ctx.x_ndim = format, shape, x.ndim
    ctx.trains_parts = any(part.requires_grad for part in parts)


def _refuse(*_: object) -> None:
    raise RuntimeError("fly: packed parts have no gradient; detach them")


def _gradient_of_x(ctx: Any, grad: Tensor) -> tuple[Tensor | None, list[None], None]:
    """With those of the parts and the format."""
    if ctx.trains_parts:
        _refuse()
    ids, *parts = ctx.saved_tensors
    result = None
    if ctx.needs_input_grad[0]:
        result = ops._transposed_linear(grad, parts, ctx.format, ids, ctx.shape)
        # Several experts may have read each row.
        result = result.sum(-2) if result.ndim > ctx.x_ndim else result
    return result, [None] * len(parts), None


def _for_given(ctx: Any, *gradients: object) -> tuple[object, ...]:
    """Torch 2.11 wants none for the last arguments, if they had their defaults."""
    return gradients[: len(ctx.needs_input_grad)]


def _save_linear(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, parts, format, bias, shape = inputs
    _save(ctx, x, parts, format, None, shape)
    ctx.trains_bias = bias is not None and bias.requires_grad


def _linear(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    bias = grad.sum_to_size(grad.shape[-1]) if ctx.trains_bias else None
    return _for_given(ctx, *_gradient_of_x(ctx, grad), bias, None)


def _save_moe_linear(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, parts, format, ids, bias, shape = inputs
    _save(ctx, x, parts, format, ids, shape)
    ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None


def _moe_linear(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    bias = None
    if ctx.bias_shape is not None:
        ids, terms = ctx.saved_tensors[0], grad.float()
        terms = terms.sum(-2) if ids.ndim == grad.ndim - 2 else terms
        bias = (
            terms.new_zeros(ctx.bias_shape).index_put([ids], terms, accumulate=True).to(grad.dtype)
        )
    return _for_given(ctx, *_gradient_of_x(ctx, grad), None, bias, None)


def _transposed_linear(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ids, *parts = ctx.saved_tensors
    if ids is None:
        result = ops.linear(grad, parts, ctx.format, None, ctx.shape)
    else:
        result = ops.moe_linear(grad, parts, ctx.format, ids, None, ctx.shape)
    return result, [None] * len(parts), None, None, None


def register() -> None:
    add = torch.library.register_autograd
    add("fly::linear", _linear, setup_context=_save_linear)
    add("fly::moe_linear", _moe_linear, setup_context=_save_moe_linear)
    add(
        "fly::_transposed_linear",
        _transposed_linear,
        setup_context=lambda ctx, inputs, output: _save(ctx, *inputs),
    )
    add("fly::dequantize", _refuse)
    add(
        "fly::quantize",
        lambda *_: (None, None),
        setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(*output),
    )
