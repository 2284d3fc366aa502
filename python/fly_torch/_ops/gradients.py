"""The ops' derivatives, backward and forward. They save the packed parts, and decode again. A
quantiser of activations counts as the identity.

`torch.library.register_autograd` has no forward mode, and `torch.func` refuses it.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from fly_torch import _C
from fly_torch._frontend.dispatch import Derivative, below_autograd, is_transformed, never_traced
from fly_torch._ops.products import PRODUCTS, Product

ops = torch.ops.fly
_library = torch.library.Library("fly_autograd", "FRAGMENT")


def _refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError("fly: packed parts have no gradient and no tangent; detach them")


def _refuse_weight(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError("fly::quantize has no gradient and no tangent; detach the weight")


class PackedProduct(Derivative):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], call: Product, *_tensors: Any) -> Tensor:
        result = compute()
        ctx.set_materialize_grads(False)
        ctx.settings = call.format, call.shape, call.transposed
        ctx.x_ndim, ctx.result_shape = call.x.ndim, result.shape
        ctx.bias_shape = None if call.bias is None else call.bias.shape
        ctx.save_for_forward(call.ids, *call.weight_parts)
        ctx.save_for_backward(call.ids, *(call.weight_parts if call.x.requires_grad else ()))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, _, trains_x, trains_bias, *trains_parts = ctx.needs_input_grad
        if any(trains_parts):
            _refuse()
        (grad,), (ids, *parts), (format, shape, transposed) = grads, ctx.saved_tensors, ctx.settings
        of_x = of_bias = None
        if grad is not None and trains_x:
            of_x = Product(grad, parts, format, ids, None, shape, None, not transposed).run()
            # Several experts may have read each row.
            of_x = of_x.sum(-2) if of_x.ndim > ctx.x_ndim else of_x
        if grad is not None and trains_bias:
            of_bias = _gradient_of_bias(grad, ids, ctx.bias_shape)
        return None, None, of_x, of_bias, *[None] * len(trains_parts)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, _, of_x, of_bias, *of_parts = tangents
        if any(each is not None for each in of_parts):
            _refuse()
        (ids, *parts), (format, shape, transposed) = ctx.saved_tensors, ctx.settings
        # Torch turns it off here, which would make an outer level's tangent zero.
        with _set_fwd_grad_enabled(True):
            if of_x is not None:
                return Product(of_x, parts, format, ids, of_bias, shape, None, transposed).run()
            rows: Tensor = of_bias if ids is None else of_bias[ids[..., None]]
            if ids is not None and rows.ndim > len(ctx.result_shape):
                rows = rows.squeeze(-2)
            return rows.expand(ctx.result_shape).clone(memory_format=torch.contiguous_format)


def _gradient_of_bias(grad: Tensor, ids: Tensor | None, shape: torch.Size) -> Tensor:
    if ids is None:
        return grad.sum_to_size(shape)
    terms = grad.float().sum(-2) if ids.ndim == grad.ndim - 2 else grad.float()
    rows, terms = ids.reshape(-1), terms.reshape(-1, shape[-1])
    return terms.new_zeros(shape).index_put([rows], terms, accumulate=True).to(grad.dtype)


class Dequantize(Derivative):
    @staticmethod
    def forward(_ctx: Any, compute: Callable[[], Tensor], *_parts: Tensor) -> Tensor:
        return compute()

    backward = jvp = staticmethod(_refuse)


class Quantize(Derivative):
    """A parameter's parts come out detached, ready for a layer."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], list[Tensor]], _weight: Tensor) -> Any:
        parts = compute()
        ctx.mark_non_differentiable(*parts)
        return tuple(parts)

    backward = jvp = staticmethod(_refuse_weight)


@never_traced
def _product(op: Any, describe: Callable[..., Product], keys: Any, *args: Any) -> Any:
    call, compute = describe(*args), functools.partial(below_autograd, op, keys, *args)
    return PackedProduct.record(compute, call, call.x, call.bias, *call.parts)


@never_traced
def linear_in_eager(x: Tensor, parts: list[Tensor], *others: Any) -> Any:
    """`linear` of a plain tensor that needs a gradient, where nothing traces or transforms. It
    spares two passes through the dispatcher."""
    call = PRODUCTS["linear"](x, parts, *others)
    compute = functools.partial(ops._forward_linear.default._op, x, parts, *others)
    return PackedProduct.record(compute, call, x, call.bias, *parts)


@never_traced
def _dequantize(keys: Any, parts: list[Tensor], *others: Any) -> Any:
    compute = functools.partial(below_autograd, ops.dequantize.default, keys, parts, *others)
    return Dequantize.record(compute, *parts)


@never_traced
def _quantize(keys: Any, weight: Tensor, format: str) -> list[Tensor]:
    # `torch.func` would make zeros of detached parts.
    if is_transformed() and weight.requires_grad and torch.is_grad_enabled():
        _refuse_weight()
    compute = functools.partial(below_autograd, ops.quantize.default, keys, weight, format)
    return list(Quantize.record(compute, weight))


def register() -> None:
    """Each op's own Autograd kernel (csrc/ops/Autograd.h) calls its twin here, if it must."""
    kernels: dict[str, Callable[..., Any]] = {"dequantize": _dequantize, "quantize": _quantize}
    for name in PRODUCTS.keys() - {"_forward_linear"}:
        kernels[name] = functools.partial(_product, getattr(ops, name).default, PRODUCTS[name])
    for name, kernel in kernels.items():
        _library.define(str(getattr(ops, name).default._schema).removeprefix("fly::"))
        kept = functools.partial(_C.call_keeping_error, kernel, [] if name == "quantize" else None)
        _library.impl(name, kept, "Autograd", with_keyset=True)
    _library.impl("reaches_device", torch.library.fallthrough_kernel, "Autograd")
